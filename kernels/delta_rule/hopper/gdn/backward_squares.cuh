// The backward's score warps. After P and A they find dP = dO E^T and dA = -dV E^T, and sum the paths between the
// chunk's tokens. All four are held transposed, so a warp owns the paths that leave its 16 tokens.
#pragma once

#include "delta_rule/hopper/gdn/backward_shared.cuh"
#include "delta_rule/hopper/gdn/scan_squares.cuh"

namespace sennit::delta_rule::hopper::gdn {

// Stores the sums of the lanes' shares of their columns in two neighbouring blocks.
SENNIT_DEVICE void store_column_sums(float* slots, int first_block, const float (&shares)[2][4]) {
  const int lane = lane_index();
  float kept[4];
#pragma unroll
  for (int j = 0; j < 4; ++j)
    kept[j] = (lane & 4 ? shares[1][j] : shares[0][j]) + shuffle_xor(lane & 4 ? shares[0][j] : shares[1][j], 4);
  slots[16 * first_block + lane % 8 * 4 + lane / 8] = half_column_sum(kept);
}

// Weighs E dO^T or E dV^T into the gradient of the plain scores, which it replaces. A path's two ends get the same fp32
// value, so that it cancels where it does not cross.
SENNIT_DEVICE void write_gradient(Blocks& square, int of, const BackwardTurn& turn, float scale, const Strip& strip) {
  Panel& panel = turn.shared.d_squares[of];
  const ChunkFactors& factors = turn.factors();
  PathSums& sums = turn.among(turn.shared.sums);
  const int warp = strip.warp;
  float levels[2], steps[2], leaving[2] = {}, own[2] = {};
  load_row_values(levels, factors.level, warp), load_row_values(steps, factors.step, warp);
  for (float& step : steps) step *= scale;
  const auto weigh = [&](int first) {
    float arriving[2][4] = {};
    Fragment scores[2];
    Block gradients[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int c = first + i;
      const auto column_levels = strip.columns(factors.level, c);
      const auto norms = strip.columns(of == kOfKeys ? factors.k_norm : factors.q_norm, c);
      strip.load(scores[i], panel, c);
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const int row = own_row(e), column = own_column(e), lag = i && e / 4 > row ? -1 : strip.lag(c, e);
        float weighted = square[2 + i][e] * norms.at[column] * fast_exp2(column_levels.at[column] - levels[row]);
        if (lag >= (of == kOfQueries)) weighted = 0.0f;
        gradients[i][e] = weighted * steps[row];
        float score = element(scores[i], e);
        if (e / 4 == row && lag == 0) own[row] = weighted * score, score = 0.0f;
        leaving[row] = fmaf(weighted, score, leaving[row]);
        arriving[i][column] = fmaf(gradients[i][e], score, arriving[i][column]);
      }
    }
    store_column_sums(sums.arriving[of][warp], first, arriving);
    strip.store(panel, first, gradients[0]), strip.store(panel, first + 1, gradients[1]);
  };
  strip.for_pairs(weigh, square);
  for (int row = 0; row < 2; ++row) leaving[row] *= scale, own[row] *= scale;
  store_row_sums(sums.leaving[of], warp, leaving);
  if (of == kOfQueries) store_row_sums(sums.own, warp, own);
}

SENNIT_DEVICE void find_squares(const Recurrence& in, const BackwardTurn& turn, int warp) {
  Shared<kBackward>& shared = turn.shared;
  find_scores(in, turn, warp);
  const Strip strip(warp);
  turn.wait(&Barriers::values);
#pragma unroll 1
  for (int of = kOfQueries; of <= kOfKeys; ++of) {
    turn.wait(of == kOfKeys ? turn.barriers().solved : turn.barriers().history);
    const Tile& x = of == kOfKeys ? shared.d_v : turn.x();
    Blocks square;
    begin_products();
    product<kAssign, 4>(square, over_rows(shared.errors[0]), over_columns(x.panels[0]));
    product<kAdd, 4>(square, over_rows(shared.errors[1]), over_columns(x.panels[1]));
    wgmma_commit();
    end_products(square);
    if (of == kOfKeys) warp_arrive(turn.barriers().multiplied);
    write_gradient(square, of, turn, of == kOfKeys ? -1.0f : in.scale, strip);
    warp_publish(turn.barriers().d_squares[of]);
  }
}

SENNIT_DEVICE void run_squares(Shared<kBackward>& shared, const Recurrence& in, int warp) {
  clear_squares(shared, warp);
  for (int i = 0; i < 2 * warp; ++i) store(shared.d_squares[i % 2], warp, i / 2, {});
  for (int i = 0; i < 4; ++i) shared.sums[i / 2].arriving[i % 2][warp][lane_index()] = 0.0f;
#pragma unroll 1
  for (uint32_t count = 0; count < shared.turns; ++count) find_squares(in, {shared, count}, warp);
}

}  // namespace sennit::delta_rule::hopper::gdn
