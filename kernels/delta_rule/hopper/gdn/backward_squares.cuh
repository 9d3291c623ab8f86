// The backward's score warps. After P and A they find dP = dO E^T and dA = -dV E^T, and sum the paths between the
// chunk's tokens. All four are held transposed, so a warp owns the paths that leave its 16 tokens.
#pragma once

#include "delta_rule/hopper/gdn/backward_shared.cuh"
#include "delta_rule/hopper/gdn/scan_squares.cuh"

namespace sennit::delta_rule::hopper::gdn {

// For a strictly upper x.
SENNIT_DEVICE void add_transpose(Fragment& x) {
  Fragment mirrored;
  transpose(mirrored, x);
#pragma unroll
  for (int p = 0; p < 4; ++p) x[p] = fma_bf16(mirrored[p], kOnes, x[p]);
}

// The loops over a warp's blocks are rolled, since the kernel's speed goes with the size of its code.
SENNIT_DEVICE void take_block(Block& block, const Blocks& square, int c) {
#pragma unroll
  for (int e = 0; e < 8; ++e)
    block[e] = c < 2 ? (c == 0 ? square[0][e] : square[1][e]) : (c == 2 ? square[2][e] : square[3][e]);
}

// Writes -A and then P, and leaves the plain scores in `plain`.
SENNIT_DEVICE void write_scores(Fragment (&plain)[2][4], const BackwardTurn& turn, float scale, int warp) {
  const ChunkFactors& factors = turn.factors();
  Keys& stage = turn.keys();
#pragma unroll 1
  for (int of = kOfKeys; of >= kOfQueries; --of) {
    Blocks square;
    begin_products();
    product<kAssign, 8>(square, over_channels(stage.k()), over_channels(stage.halves[0].panels[of]));
    wgmma_commit();
    float levels[2], steps[2];
    load_row_values(levels, factors.level, warp), load_row_values(steps, factors.step, warp);
    for (float& step : steps) step *= of == kOfKeys ? -1.0f : scale;
    end_products(square);
#pragma unroll 1
    for (int c = 3; c >= warp; --c) {
      Block scores, weights;
      take_block(scores, square, c);
      find_weights(weights, factors, levels, steps, c, warp);
      store_weighted(of == kOfKeys ? turn.squares().inverse : turn.squares().scores, scores,
                     of == kOfKeys ? factors.k_norm : factors.q_norm, 1.0f, weights, c, warp);
    }
    warp_publish(of == kOfKeys ? turn.barriers().scored : turn.barriers().attended);
#pragma unroll
    for (int i = 0; i < 16; ++i) plain[kOfKeys][i / 4][i % 4] = plain[kOfQueries][i / 4][i % 4];
    pack_all(plain[kOfQueries], square);
  }
}

// Weighs E dO^T or E dV^T into the gradient of the plain scores, which it replaces. A path's two ends get the same fp32
// value, so that it cancels where it does not cross.
SENNIT_DEVICE void write_gradient(const Blocks& square, int of, const BackwardTurn& turn, float scale, int warp) {
  Panel& panel = turn.shared.d_squares[of];
  const ChunkFactors& factors = turn.factors();
  PathSums& sums = turn.among(turn.shared.sums);
  const Lag lag(warp);
  float levels[2], steps[2], leaving[2] = {}, own[2] = {};
  load_row_values(levels, factors.level, warp), load_row_values(steps, factors.step, warp);
  for (float& step : steps) step *= scale;
#pragma unroll 1
  for (int c = 3; c >= warp; --c) {
    const auto column_levels = load_columns(factors.level, c);
    const auto norms = load_columns(of == kOfKeys ? factors.k_norm : factors.q_norm, c);
    Block gradient;
    Fragment scores, packed;
    float arriving[4] = {};
    load(scores, panel, warp, c);
    take_block(gradient, square, c);
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const int row = own_row(e), column = own_column(e), behind = e / 4 > row ? -1 : lag(c, e);
      float weighted = gradient[e] * norms.at[column] * fast_exp2(column_levels.at[column] - levels[row]);
      if (behind >= (of == kOfQueries)) weighted = 0.0f;
      gradient[e] = weighted * steps[row];
      const bool meet = e / 4 == row && behind == 0;
      const float score = meet ? 0.0f : element(scores, e);
      if (meet) own[row] = weighted * element(scores, e);
      leaving[row] = fmaf(weighted, score, leaving[row]);
      arriving[column] = fmaf(gradient[e], score, arriving[column]);
    }
    store_column_sums(sums.arriving[of][warp], c, arriving);
    pack(packed, gradient);
    if (of == kOfKeys && c == warp) add_transpose(packed);
    if (of == kOfKeys) store_transposed(panel, c, warp, packed);
    store(panel, warp, c, packed);
  }
  for (int row = 0; row < 2; ++row) leaving[row] *= scale, own[row] *= scale;
  store_row_sums(sums.leaving[of], warp, leaving);
  if (of == kOfQueries) store_row_sums(sums.own, warp, own);
}

SENNIT_DEVICE void find_squares(const Recurrence& in, const BackwardTurn& turn, int warp) {
  Shared<kBackward>& shared = turn.shared;
  turn.wait(&Barriers::keys);
  clear_tail(turn);
  Fragment plain[2][4] = {};
  write_scores(plain, turn, in.scale, warp);
  turn.wait_for_earlier(1);
  // The plain scores wait where their gradients will go.
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (i % 4 >= warp) store(shared.d_squares[i / 4], warp, i % 4, plain[i / 4][i % 4]);
  }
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
    write_gradient(square, of, turn, of == kOfKeys ? -1.0f : in.scale, warp);
    warp_publish(turn.barriers().d_squares[of]);
  }
}

SENNIT_DEVICE void run_squares(Shared<kBackward>& shared, const Recurrence& in, uint32_t turns, int warp) {
  clear_squares(shared, warp);
  for (int c = 0; c < warp; ++c) {
    store(shared.d_squares[kOfQueries], warp, c, {});
    for (int i = 0; i < 4; ++i) store_column_sums(shared.sums[i / 2].arriving[i % 2][warp], c, {});
  }
#pragma unroll 1
  for (uint32_t count = 0; count < turns; ++count) find_squares(in, {shared, count}, afresh(warp) & 3);
}

}  // namespace sennit::delta_rule::hopper::gdn
