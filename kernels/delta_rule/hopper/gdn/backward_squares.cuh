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

// Weighs E dO^T or E dV^T into the gradient of the plain scores, which it replaces. A path's two ends get the same fp32
// value, so that it cancels where it does not cross.
template <Square Of>
SENNIT_DEVICE void write_square(const Blocks& square, const BackwardTurn& turn, float scale, int warp) {
  Panel& panel = turn.shared.d_squares[Of];
  const ChunkFactors& factors = turn.factors();
  PathSums& sums = turn.among(turn.shared.sums);
  float levels[2], steps[2], leaving[2] = {}, own[2] = {}, arriving[4][4] = {};
  load_row_values(levels, factors.level, warp), load_row_values(steps, factors.step, warp);
  for (float& step : steps) step *= scale;
  const auto weigh = [&](int c, bool on_diagonal) {
    const auto column_levels = load_columns(factors.level, c);
    const auto norms = load_columns(Of == kOfKeys ? factors.k_norm : factors.q_norm, c);
    Block gradient;
    Fragment scores, packed;
    load(scores, panel, warp, c);
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const int row = own_row(e), column = own_column(e), behind = on_diagonal ? Lag(0)(0, e) : -1;
      const bool may_meet = on_diagonal && e / 4 == row;
      float weighted = square[c][e] * norms.at[column] * fast_exp2(column_levels.at[column] - levels[row]);
      if (may_meet ? behind >= (Of == kOfQueries) : on_diagonal && e / 4 < row) weighted = 0.0f;
      gradient[e] = weighted * steps[row];
      if (Of == kOfQueries && may_meet && behind == 0) {
        own[row] = weighted * element(scores, e);
      } else {
        leaving[row] = fmaf(weighted, element(scores, e), leaving[row]);
        arriving[c][column] = fmaf(gradient[e], element(scores, e), arriving[c][column]);
      }
    }
    pack(packed, gradient);
    if (Of == kOfKeys && on_diagonal) add_transpose(packed);
    if (Of == kOfKeys && !on_diagonal) store_transposed(panel, c, warp, packed);
    store(panel, warp, c, packed);
  };
#pragma unroll
  for (int c = 3; c >= 0; --c) {
    if (c > 0 && c > warp) {
      weigh(c, false);
    } else if (c == warp) {
      weigh(c, true);
    }
  }
#pragma unroll
  for (int c = 0; c < 4; ++c) store_column_sums(sums.arriving[Of][warp], c, arriving[c]);
  for (int row = 0; row < 2; ++row) leaving[row] *= scale, own[row] *= scale;
  store_row_sums(sums.leaving[Of], warp, leaving);
  if (Of == kOfQueries) store_row_sums(sums.own, warp, own);
}

SENNIT_DEVICE void multiply_errors(Blocks& square, const Shared<kBackward>& shared, const Tile& x) {
  begin_products();
  product<kAssign, 4>(square, over_rows(shared.errors[0]), over_columns(x.panels[0]));
  product<kAdd, 4>(square, over_rows(shared.errors[1]), over_columns(x.panels[1]));
  wgmma_commit();
  end_products(square);
}

SENNIT_DEVICE void find_squares(const Recurrence& in, const BackwardTurn& turn, int warp) {
  Shared<kBackward>& shared = turn.shared;
  Block both[8];
  find_scores(both, in, turn, warp);
  turn.wait_for_earlier(1);
  // The plain scores wait where their gradients will go.
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    Fragment packed;
    pack(packed, both[i]);
    if (i % 4 >= warp) store(shared.d_squares[i / 4], warp, i % 4, packed);
  }
  Blocks square;
  turn.wait(&Barriers::values), turn.wait(&BackwardBarriers::history);
  multiply_errors(square, shared, turn.x());
  write_square<kOfQueries>(square, turn, in.scale, warp);
  warp_publish(turn.barriers().d_queries);

  turn.wait(&BackwardBarriers::solved);
  multiply_errors(square, shared, shared.d_v);
  write_square<kOfKeys>(square, turn, -1.0f, warp);
  warp_publish(turn.barriers().d_keys);
}

SENNIT_DEVICE void run_squares(Shared<kBackward>& shared, const Recurrence& in, uint32_t turns, int warp) {
  clear_squares(shared, warp);
  for (int c = 0; c < warp; ++c) store(shared.d_squares[kOfQueries], warp, c, {});
#pragma unroll 1
  for (uint32_t count = 0; count < turns; ++count) find_squares(in, {shared, count}, afresh(warp) & 3);
}

}  // namespace sennit::delta_rule::hopper::gdn
