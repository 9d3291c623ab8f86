// The gradient kernel's warpgroups for dC and for dB. The one whose side faces the far tokens also has the pairs with
// those. All such pairs cross the run's middle, so their decay is a factor for the row times one for the column,
// neither of which can overflow. That makes the far values a wider part of the state, and G the keys for it.
#pragma once

#include "ssd/hopper/gradients_workers.cuh"

namespace sennit::ssd::hopper {

// sum += weights * term, and dots += this lane's share of <term, keys> along each row.
SENNIT_DEVICE void add_term(Block& sum, float (&dots)[2], const Block& term, const float (&weights)[2],
                            const Fragment& keys) {
#pragma unroll
  for (int e = 0; e < 8; ++e) {
    sum[e] = fmaf(term[e], weights[own_row(e)], sum[e]);
    dots[own_row(e)] = fmaf(term[e], element(keys, e), dots[own_row(e)]);
  }
}

// The decay between each of this lane's tokens and a level on its side, and the same times d if the token writes.
struct RowDecay {
  float decays[2], weights[2];

  SENNIT_DEVICE RowDecay(const TokenSums& sums, float edge, int side, int half, int warp) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int token = kChunk * half + own_token(warp, row);
      const float fall = sums.level[token] - edge;
      decays[row] = fast_exp2(side == kReading ? fall : -fall);
      weights[row] = side == kReading ? decays[row] : decays[row] * sums.step[token];
    }
  }
};

// sum += e * (dY S), or w d * (X dS)
template <int Slices>
SENNIT_DEVICE void add_state_terms(Block (&sum)[4 * Slices], const GradientStage<Slices>& stage, const Panel* keys,
                                   TokenSums& sums, int side, int half, int warp) {
  const RowDecay decay(sums, side == kReading ? 0.0f : sums.level[kWindow - 1], side, half, warp);
  float dots[2] = {};
#pragma unroll
  for (int slice = 0; slice < Slices; ++slice) {
    Block term[4];
    Fragment own_keys[4];
    start_product(term, stage.values[side], over_rows(stage.states[side][slice]));
    load(own_keys[0], keys[slice], warp, 0);
    end_products(term);
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      if (c < 3) load(own_keys[c + 1], keys[slice], warp, c + 1);
      add_term(sum[4 * slice + c], dots, term[c], decay.weights, own_keys[c]);
    }
  }
  write_row_sums(sums.recalled[side], warp, decay.decays[0] * dots[0], decay.decays[1] * dots[1]);
}

// G and dG between the block's tokens, as rows, and the far ones.
struct FarPairs {
  Fragment scores[4];
  Block d_scores[4];

  template <int Slices>
  SENNIT_DEVICE void begin(const GradientShared<Slices>& shared, int side) {
    start_product<4 * Slices>(d_scores, shared.keys[side][0], over_columns(shared.far_keys));
    end_products(d_scores);
    pack_all(scores, d_scores);
    clear(d_scores);
  }

  template <int Slices>
  SENNIT_DEVICE void add(const GradientStage<Slices>& stage, TokenSums& sums, int side, int half, int warp) {
    Block v[4];
    start_product(v, stage.values[side], over_columns(stage.far_values));
    const RowDecay decay(sums, sums.level[kChunk - 1], side, half, warp);
    float dots[2] = {};
    end_products(v);
    pin(scores);
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const auto scales = load_columns(sums.far_scale, c);
      Block term;
#pragma unroll
      for (int e = 0; e < 8; ++e) term[e] = v[c][e] * scales.at[own_column(e)];
      add_term(d_scores[c], dots, term, decay.weights, scores[c]);
    }
    write_row_sums(sums.far_pairs, warp, decay.decays[0] * dots[0], decay.decays[1] * dots[1]);
  }
};

// The eight such warps of a window's two halves each take an eighth of <S, dS>, as the trace of a product.
template <int Slices>
SENNIT_DEVICE void write_through(const GradientStage<Slices>& stage, TokenSums& sums, int half, int warp) {
  Block all;
  fill(all, 0.0f);
#pragma unroll
  for (int i = 0; i < 2 * Slices; ++i) {
    Fragment state, d_state;
    load(state, stage.states[kReading][i / 2], warp, 2 * half + i % 2);
    load(d_state, stage.states[kWriting][i / 2], warp, 2 * half + i % 2);
    multiply(all, state, d_state);
  }
  float rows[2];
  diagonal(rows, all);
  const float sum = sum_lanes<4, 32>(rows[0] + rows[1]);
  if (lane_index() == 0) sums.through[warp] = sum;
}

// Stores a warp's rows of dB or dC. Those in bf16 pass through `staging`, to leave in whole lines.
template <int Blocks>
SENNIT_DEVICE void store_gradient(const DenseArray& to, const Block (&x)[Blocks], Panel* staging,
                                  const SsdGradientParams& p, const Job& job, int warp) {
  const Sizes& sizes = p.sizes;
  const int pitch = sizes.heads / sizes.group * sizes.slices * kWidth, rows = tokens_from(job, job.half);
  const int64_t token = job.part * p.rows + int64_t(job.row) * sizes.tokens + job.begin + kChunk * job.half;
  const int64_t first = token * pitch + (job.group * sizes.slices + job.first_slice) * kWidth;
  if (to.dtype == kFloat32) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (own_token(warp, row) >= rows) continue;
      float* own = static_cast<float*>(to.data) + first + int64_t(own_token(warp, row)) * pitch + column_of(0);
#pragma unroll
      for (int i = 0; i < 2 * Blocks; ++i) {
        const float* pair = x[i / 2] + 4 * (i % 2) + 2 * row;
        write_floats(own + 8 * i, {pair[0], pair[1]});
      }
    }
    return;
  }
#pragma unroll
  for (int c = 0; c < Blocks; ++c) {
    Fragment packed;
    pack(packed, x[c]);
    store(staging[c / 4], warp, c % 4, packed);
  }
  sync_warp();
#pragma unroll
  for (int i = 0; i < Blocks; ++i) {
    const int row = 16 * warp + i % 4 * 4 + lane_index() / 8, piece = lane_index() % 8;
    uint16_t* line = static_cast<uint16_t*>(to.data) + first + int64_t(row) * pitch + i / 4 * kWidth;
    if (row < rows) reinterpret_cast<Vector<uint32_t, 4>*>(line)[piece] = staging[i / 4].pieces[row][(piece ^ row) & 7];
  }
  fence_async_proxy();
}

template <bool Facing, int Slices>
SENNIT_DEVICE void work_on_keys(GradientShared<Slices>& shared, const SsdGradientParams& p, int run, int first_turn,
                                int warp) {
  const int half = shuffle(shared.job.half, 0), side = Facing ? facing_side(half) : 1 - facing_side(half);
  wait_for_keys(shared, run);
  FarPairs far;
  if (Facing) far.begin(shared, side);
  Block sum[4 * Slices];
  clear(sum);
  for_slabs(shared, first_turn, [&](const GradientStage<Slices>& stage, TokenSums& sums) {
    if (!Facing) write_through(stage, sums, half, warp);
    add_state_terms(sum, stage, shared.keys[side], sums, side, half, warp);
    if (Facing) far.add(stage, sums, side, half, warp);
  });

  // dC += dG B, or dB += dG^T C
  Fragment far_gradients[4];
  if (Facing) pack_all(far_gradients, far.d_scores), pin(far_gradients);
  sync_named(kWorkerBarrier, kWorkers);
  begin_products(sum);
  if (Facing) product<kAdd>(sum, far_gradients, over_rows(shared.far_keys));
  product<kAdd, 4>(sum, over_columns(score_gradients(shared, side)), over_rows(shared.keys[1 - side]));
  wgmma_commit();
  end_products(sum);
  store_gradient(side == kReading ? p.dc : p.db, sum, shared.stages[0].states[side], p, shared.job, warp);
}

}  // namespace sennit::ssd::hopper
