// The gradient kernel's three working warpgroups. Each owns one 64 x 64 block of G's lower triangle and of its
// gradient. The two on the diagonal also own dC for their tokens, and the third owns all of dB.
#pragma once

#include "ssd/hopper/gradients_shared.cuh"
#include "ssd/hopper/triangle.cuh"
#include "tiles/runs.cuh"

namespace sennit::ssd::hopper {

// A warp's place: its warpgroup's block covers the halves `reading` (rows) and `writing` (columns).
struct Worker {
  int block, reading, writing, warp;

  // The token of one of this lane's two rows.
  SENNIT_DEVICE int token(int half, int row) const { return kChunk * half + 16 * warp + row_of(2 * row); }

  // Writes a value for each of this lane's rows. The four lanes of a row have the same.
  SENNIT_DEVICE void write_rows(float* to, int half, const float (&values)[2]) const {
    if (lane_index() % 4 < 2) to[token(half, lane_index() % 2)] = lane_index() % 2 ? values[1] : values[0];
  }

  // Writes the entries of a block on the diagonal whose row is their column.
  SENNIT_DEVICE void write_diagonal(float* to, const Block (&x)[4]) const {
    const int row = row_of(0), owned = column_of(0) == row / 2 * 2 ? warp : -1;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      if (c != owned) continue;
      to[kChunk * reading + 16 * c + row] = row % 2 ? x[c][1] : x[c][0];
      to[kChunk * reading + 16 * c + row + 8] = row % 2 ? x[c][7] : x[c][6];
    }
  }
};

template <Major B>
SENNIT_DEVICE void start_product(Block (&sum)[4], const Panel& a, Operand<B> b) {
  begin_products();
  product<kAssign, 4>(sum, over_columns(a), b);
  wgmma_commit();
}

// Loads B and C, and finds this warp's rows of G.
template <bool Diagonal>
SENNIT_DEVICE void begin_run(GradientShared& shared, const SsdGradientParams& p, const Worker& worker, int run) {
  const Job& job = shared.job;
  if (Diagonal && thread_index() == 0) {
    mbarrier_arrive_expecting(shared.group_loaded, 4 * sizeof(Panel));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = kWidth * job.slice, token = job.begin + kChunk * half;
      tma_load(shared_address(&shared.b[half]), p.b, column, job.group, token, job.row, shared.group_loaded);
      tma_load(shared_address(&shared.c[half]), p.c, column, job.group, token, job.row, shared.group_loaded);
    }
  }
  sync_warp();
  mbarrier_wait(shared.group_loaded, run % 2);
#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    clear_last_rows(shared.b[half], max(job.length - kChunk * half, 0), thread_index(), kWorkers);
    clear_last_rows(shared.c[half], max(job.length - kChunk * half, 0), thread_index(), kWorkers);
  }
  fence_async_proxy();
  sync_named(kWorkerBarrier, kWorkers);

  Block scores[4];
  start_product(scores, shared.c[worker.reading], over_columns(shared.b[worker.writing]));
  end_products(scores);
  // Z leaves the diagonal out: under strong decay its rounding alone would be larger than the decay's gradient.
  if (Diagonal) {
    worker.write_diagonal(shared.own_scores, scores);
    keep_only(scores, ~triangle<true>(worker.warp));
  }
  store_rows(shared.scores[worker.block], worker.warp, scores);
  sync_warp();
}

// Adds V * L * d to dG, finds this lane's share of the sums of Z's rows, and writes the sums of its columns. Both sums
// come from the same unrounded values, because they have to cancel.
SENNIT_DEVICE void add_pairs(Block (&d_scores)[4], float (&rows)[2], const Block (&v)[4], const float (&row_levels)[2],
                             uint32_t kept, const GradientShared& shared, TokenSums& sums, const Worker& worker) {
  const int lane = lane_index();
  rows[0] = rows[1] = 0.0f;
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    Fragment scores;
    load(scores, shared.scores[worker.block], worker.warp, c);
    const int first = 16 * c + column_of(0);
    float levels[2][2], steps[2][2], columns[4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      read_floats(levels[i], sums.level + kChunk * worker.writing + first + 8 * i);
      read_floats(steps[i], sums.step + kChunk * worker.writing + first + 8 * i);
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const int row = own_row(e), column = own_column(e);
      const float step = steps[e / 4][e % 2], decay = fast_exp2(row_levels[row] - levels[e / 4][e % 2]);
      const float pair = kept >> (8 * c + e) & 1 ? v[c][e] * decay : 0.0f, z = pair * element(scores, e);
      d_scores[c][e] = fmaf(pair, step, d_scores[c][e]);
      columns[column] = row == 0 ? z : columns[column] + z;
      rows[row] = fmaf(z, step, rows[row]);
    }
    sums.columns[worker.block][worker.warp][first + lane / 8 % 2 + lane / 16 * 8] = column_sum(columns);
  }
}

// sum += weights * term, and dots = this lane's share of <term, other> along each row.
SENNIT_DEVICE void add_state_term(Block (&sum)[4], float (&dots)[2], const Block (&term)[4], const float (&weights)[2],
                                  const Panel& other, int warp) {
  dots[0] = dots[1] = 0.0f;
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    Fragment values;
    load(values, other, warp, c);
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      sum[c][e] = fmaf(term[c][e], weights[own_row(e)], sum[c][e]);
      dots[own_row(e)] = fmaf(term[c][e], element(values, e), dots[own_row(e)]);
    }
  }
}

// Eight warps each take an eighth of <S, dS>, as the trace of a product. Any order of the elements will do.
SENNIT_DEVICE void write_through(const GradientStage& stage, TokenSums& sums, int warp) {
  Fragment state[2], d_state[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    load(state[i], stage.state, warp / 2, warp % 2 * 2 + i);
    load(d_state[i], stage.d_state, warp / 2, warp % 2 * 2 + i);
  }
  float rows[2];
  row_products(rows, state, d_state);
  const float sum = sum_lanes<4, 32>(rows[0] + rows[1]);
  if (lane_index() == 0) sums.through[warp] = sum;
}

// Calls work(stage, sums) for each slab.
template <class Work>
SENNIT_DEVICE void for_slabs(GradientShared& shared, int first_turn, Work work) {
  const int end = first_turn + shuffle(shared.job.slabs, 0);
#pragma unroll 1
  for (uint32_t turn = first_turn; turn < end; ++turn) {
    const int index = turn % kGradientStages, parity = turn / kGradientStages % 2;
    mbarrier_wait(shared.ready[index], parity);
    mbarrier_wait(shared.loaded[index], parity);
    work(shared.stages[index], shared.sums[index]);
    warp_arrive(shared.done[index]);
  }
}

SENNIT_DEVICE void clear(Block (&x)[4]) {
#pragma unroll
  for (int c = 0; c < 4; ++c) fill(x[c], 0.0f);
}

SENNIT_DEVICE void share_score_gradients(GradientShared& shared, const Worker& worker, const Block (&d_scores)[4]) {
  store_rows(shared.scores[worker.block], worker.warp, d_scores);
  fence_async_proxy();
  sync_named(kWorkerBarrier, kWorkers);
}

// Stores a warp's rows of dB or dC.
SENNIT_DEVICE void store_gradient(const DenseArray& to, const Block (&x)[4], const SsdGradientParams& p, const Job& job,
                                  const Worker& worker, int half) {
  const Sizes& sizes = p.sizes;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int token = worker.token(half, row);
    if (token >= job.length) continue;
    const int64_t index = job.part * p.rows + int64_t(job.row) * sizes.tokens + job.begin + token;
    const int64_t first = ((index * (sizes.heads / sizes.group) + job.group) * sizes.slices + job.slice) * kWidth;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float* pair = x[i / 2] + 4 * (i % 2) + 2 * row;
      store_run(to.data, first + column_of(0) + 8 * i, to.dtype == kFloat32 ? kFloat32 : kBFloat16, {pair[0], pair[1]});
    }
  }
}

// dC = dG B + sum of e * (dY S)
SENNIT_DEVICE void work_on_diagonal(GradientShared& shared, const SsdGradientParams& p, int run, int first_turn,
                                    int half, int warp) {
  const Worker worker{half, half, half, warp};
  begin_run<true>(shared, p, worker, run);
  Block d_scores[4], dc[4];
  clear(d_scores), clear(dc);
  const uint32_t lower = triangle<false>(warp);
  for_slabs(shared, first_turn, [&](const GradientStage& stage, TokenSums& sums) {
    Block term[4];
    write_through(stage, sums, 4 * half + warp);
    start_product(term, stage.dy[half], over_columns(stage.x[half]));
    const float levels[2] = {sums.level[worker.token(half, 0)], sums.level[worker.token(half, 1)]};
    float rows[2], dots[2];
    end_products(term);
    worker.write_diagonal(sums.own, term);
    add_pairs(d_scores, rows, term, levels, afresh(lower), shared, sums, worker);

    start_product(term, stage.dy[half], over_rows(stage.state));
    const float weights[2] = {fast_exp2(levels[0]), fast_exp2(levels[1])};
    end_products(term);
    add_state_term(dc, dots, term, weights, shared.c[half], warp);
    worker.write_rows(sums.late, half,
                      {row_sum(fmaf(weights[0], dots[0], rows[0])), row_sum(fmaf(weights[1], dots[1], rows[1]))});
  });

  share_score_gradients(shared, worker, d_scores);
  const auto add = [&](const Panel& scores, const Panel& b) {
    begin_products(dc);
    product<kAdd, 4>(dc, over_columns(scores), over_rows(b));
    wgmma_commit();
    end_products(dc);
  };
  add(shared.scores[half], shared.b[half]);
  if (half == 1) add(shared.scores[2], shared.b[0]);
  store_gradient(p.dc, dc, p, shared.job, worker, half);
}

// dB = dG^T C + sum of w d * (X dS)
SENNIT_DEVICE void work_below_diagonal(GradientShared& shared, const SsdGradientParams& p, int run, int first_turn,
                                       int warp) {
  const Worker worker{2, 1, 0, warp};
  begin_run<false>(shared, p, worker, run);
  Block d_scores[4], db[2][4];
  clear(d_scores), clear(db[0]), clear(db[1]);
  for_slabs(shared, first_turn, [&](const GradientStage& stage, TokenSums& sums) {
    Block term[4];
    start_product(term, stage.dy[1], over_columns(stage.x[0]));
    const float levels[2] = {sums.level[worker.token(1, 0)], sums.level[worker.token(1, 1)]};
    float rows[2];
    end_products(term);
    add_pairs(d_scores, rows, term, levels, ~0u, shared, sums, worker);
    worker.write_rows(sums.crossing, 0, {row_sum(rows[0]), row_sum(rows[1])});

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      start_product(term, stage.x[half], over_rows(stage.d_state));
      float decays[2], weights[2], dots[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        decays[row] = fast_exp2(sums.level[kWindow - 1] - sums.level[worker.token(half, row)]);
        weights[row] = decays[row] * sums.step[worker.token(half, row)];
      }
      end_products(term);
      add_state_term(db[half], dots, term, weights, shared.b[half], warp);
      worker.write_rows(sums.carried, half, {decays[0] * row_sum(dots[0]), decays[1] * row_sum(dots[1])});
    }
  });

  share_score_gradients(shared, worker, d_scores);
  begin_products(db[0], db[1]);
  product<kAdd, 4>(db[0], over_rows(shared.scores[0]), over_rows(shared.c[0]));
  product<kAdd, 4>(db[0], over_rows(shared.scores[2]), over_rows(shared.c[1]));
  product<kAdd, 4>(db[1], over_rows(shared.scores[1]), over_rows(shared.c[1]));
  wgmma_commit();
  end_products(db[0], db[1]);
  store_gradient(p.db, db[0], p, shared.job, worker, 0);
  store_gradient(p.db, db[1], p, shared.job, worker, 1);
}

}  // namespace sennit::ssd::hopper
