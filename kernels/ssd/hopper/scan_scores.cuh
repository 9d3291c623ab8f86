// A scan's scoring warps, which find M ahead of the state. Each owns the rows of 16 reading tokens.
#pragma once

#include "ssd/hopper/scan_shared.cuh"
#include "ssd/hopper/triangle.cuh"

namespace sennit::ssd::hopper {

template <int Slices>
SENNIT_DEVICE void run_scores(ScanShared<Slices>& shared, const SsdScanParams& p, const Walk& walk, int warp) {
  const uint32_t passed = p.reverse ? triangle<true>(warp) : triangle<false>(warp);
#pragma unroll 1
  for (int turn = 0; turn < walk.turns; ++turn) {
    const int index = turn % ScanShared<Slices>::kStages;
    ScanStage<Slices>& stage = shared.stages[index];
    const ScanFactors& factors = shared.factors[index];
    wait_for_stage(shared, turn);
    Block scores[4];
    begin_products();
    product<kAssign, 4 * Slices>(scores, over_columns(stage.reader), over_columns(stage.writer));
    wgmma_commit();

    float row_levels[2], row_scales[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int slot = column_slot(16 * warp + row_of(2 * row));
      row_levels[row] = factors.level[slot], row_scales[row] = factors.row_scale[slot];
    }
    Block weights[4];
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const auto levels = load_columns(factors.level, c), scales = load_columns(factors.column_scale, c);
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const float decay = fast_exp2(row_levels[own_row(e)] - levels.at[own_column(e)]);
        weights[c][e] = decay * scales.at[own_column(e)] * row_scales[own_row(e)];
      }
    }
    pin(weights);
    end_products(scores);
#pragma unroll
    for (int i = 0; i < 32; ++i) scores[i / 8][i % 8] *= weights[i / 8][i % 8];
    keep_only(scores, afresh(passed));
    store_rows(stage.scores, warp, scores);
    warp_publish(shared.scored[index]);
  }
}

}  // namespace sennit::ssd::hopper
