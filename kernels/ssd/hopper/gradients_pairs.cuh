// The gradient kernel's warpgroup for the pairs of tokens inside the block's half. It holds their G and dG.
#pragma once

#include "ssd/hopper/gradients_workers.cuh"
#include "ssd/hopper/triangle.cuh"

namespace sennit::ssd::hopper {

// Writes the entries whose row is their column.
SENNIT_DEVICE void write_diagonal(float* to, const Block (&x)[4], int warp) {
  const int row = row_of(0), owned = column_of(0) == row / 2 * 2 ? warp : -1;
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    if (c != owned) continue;
    to[16 * c + row] = row % 2 ? x[c][1] : x[c][0];
    to[16 * c + row + 8] = row % 2 ? x[c][7] : x[c][6];
  }
}

// Adds V * L * d to dG, and writes the sums of Z's rows and columns. Both come from the same unrounded values, because
// they have to cancel.
SENNIT_DEVICE void add_pairs(Block (&d_scores)[4], const Block (&v)[4], const Block (&scores)[4], uint32_t kept,
                             TokenSums& sums, int half, int warp) {
  const int lane = lane_index();
  const float *level = sums.level + kChunk * half, *step = sums.step + kChunk * half;
  const float row_levels[2] = {level[own_token(warp, 0)], level[own_token(warp, 1)]};
  float rows[2] = {};
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    const int first = 16 * c + column_of(0);
    float levels[2][2], steps[2][2], columns[4];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      read_floats(levels[i], level + first + 8 * i), read_floats(steps[i], step + first + 8 * i);
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const int row = own_row(e), column = own_column(e);
      const float d = steps[e / 4][e % 2], decay = fast_exp2(row_levels[row] - levels[e / 4][e % 2]);
      const float pair = kept >> (8 * c + e) & 1 ? v[c][e] * decay : 0.0f, z = pair * scores[c][e];
      d_scores[c][e] = fmaf(pair, d, d_scores[c][e]);
      columns[column] = row == 0 ? z : columns[column] + z;
      rows[row] = fmaf(z, d, rows[row]);
    }
    sums.columns[warp][first + lane / 8 % 2 + lane / 16 * 8] = column_sum(columns);
  }
  write_row_sums(sums.rows, warp, rows[0], rows[1]);
}

template <int Slices>
SENNIT_DEVICE void work_on_pairs(GradientShared<Slices>& shared, const SsdGradientParams& p, int run, int first_turn,
                                 int warp) {
  if (warp == 0 && elect_lane()) load_keys(shared, p);
  sync_warp();
  const int half = shuffle(shared.job.half, 0);
  wait_for_keys(shared, run);
  Block scores[4], d_scores[4];
  start_product<4 * Slices>(scores, shared.keys[kReading][0], over_columns(shared.keys[kWriting]));
  end_products(scores);
  // Z leaves the diagonal out: under strong decay its rounding alone would be larger than the decay's gradient.
  write_diagonal(shared.own_scores, scores, warp);
  keep_only(scores, ~triangle<true>(warp));
  clear(d_scores);

  const uint32_t lower = triangle<false>(warp);
  for_slabs(shared, first_turn, [&](const GradientStage<Slices>& stage, TokenSums& sums) {
    Block v[4];
    start_product(v, stage.values[kReading], over_columns(stage.values[kWriting]));
    end_products(v);
    write_diagonal(sums.own, v, warp);
    add_pairs(d_scores, v, scores, afresh(lower), sums, half, warp);
  });

#pragma unroll
  for (int c = 0; c < 4; ++c) {
    Fragment packed;
    pack(packed, d_scores[c]);
    store(score_gradients(shared, kReading), warp, c, packed);
    store_transposed(score_gradients(shared, kWriting), c, warp, packed);
  }
  fence_async_proxy();
  sync_named(kWorkerBarrier, kWorkers);
}

}  // namespace sennit::ssd::hopper
