// The backward's three inverse warps. Each round they find T for a chunk. Then the second turns the path sums of the
// chunk before into dg and dbeta, and the first two activate the gates of the chunk after. A lane has two neighbouring
// tokens.
#pragma once

#include "delta_rule/hopper/gdn/backward_copies.cuh"
#include "delta_rule/hopper/inverse.cuh"

namespace sennit::delta_rule::hopper::gdn {

// `shares` gathers the lane's parts of ddt_bias and dA_log.
SENNIT_DEVICE void write_gate_gradients(float (&shares)[2], const GdnBackwardParams& p, const BackwardTurn& turn) {
  const Recurrence& in = p.scan.inputs;
  const ChunkFactors& factors = turn.factors();
  const PathSums& sums = turn.among(turn.shared.sums);
  const int first_slot = column_slot(2 * lane_index());
  float ending[2], stored[2], db[2], da[2], through = 0.0f;
#pragma unroll
  for (const float share : sums.through) through += share;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int slot = first_slot + i;
    float arriving = sums.entering[0][slot] + sums.entering[1][slot];
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      arriving += sums.arriving[0][block][slot] + sums.arriving[1][block][slot];
    }
    const float leaving = sums.leaving[0][slot] + sums.leaving[1][slot];
    const float to_end = fast_exp2(factors.level[kChunk - 1] - factors.level[slot]);
    const float written = (sums.written[0][slot] + sums.written[1][slot]) * to_end;
    ending[i] = arriving - leaving * factors.step[slot];
    stored[i] = written * factors.step[slot];
    db[i] = (leaving + sums.own[slot] + written) * factors.k_norm[slot];
  }
  sum_crossing_paths(da, ending, stored, through * factors.decay);

#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = 2 * lane_index() + i, slot = first_slot + i;
    if (token >= turn.tokens()) continue;
    const int64_t index = turn.shared.walk.row(in, turn.chunk()) + token * in.value_heads;
    const float dg = da[i] * factors.gate_slope[slot];
    store_float(p.dg.data, index, p.dg.dtype, dg);
    store_float(p.d_beta.data, index, p.d_beta.dtype, db[i] * factors.beta_slope[slot]);
    shares[0] += dg, shares[1] += da[i] * factors.a_log_slope[slot];
  }
}

// The third warp, which has no gates, takes the two shortest rows and the longest column.
SENNIT_DEVICE void find_inverse_by_three(const BackwardTurn& turn, int warp) {
  Panel& panel = turn.squares().inverse;
  turn.wait(&Barriers::scored);
#pragma unroll 1
  for (int row = warp == 2 ? 0 : 2 + warp; row <= (warp == 2 ? 1 : 2 + warp); ++row) invert_diagonal(panel, row);
  sync_named(kDiagonalBarrier, 96);
  substitute_column(panel, 2 - warp, kInverseBarrier);
  warp_publish(turn.barriers().ready);
}

SENNIT_DEVICE void run_inverse(Shared<kBackward>& shared, const GdnBackwardParams& p, uint32_t turns, int warp) {
  GateReader<kBackward> gates(shared, p.scan.inputs, turns, warp);
  float shares[2] = {};
#pragma unroll 1
  for (uint32_t count = 0; count < turns + 2; ++count) {
    if (count >= 1 && count <= turns) find_inverse_by_three({shared, count - 1}, afresh(warp) & 3);
    if (count >= 2 && warp == 1) {
      const BackwardTurn finished{shared, count - 2};
      finished.wait(&Barriers::done);
      write_gate_gradients(shares, p, finished);
    }
    if (count < turns && warp < 2) gates.write(p.scan, {shared, count}, turns, warp);
    if (count <= turns && warp == 2) exchange_values(p.scan, {shared, count}, turns);
  }
  if (warp != 1 || !p.gate_sums) return;
  for (float& share : shares) share = sum_lanes<1, 32>(share);
  if (lane_index() == 0) write_floats(p.gate_sums + 2 * int64_t(shared.number), shares);
}

}  // namespace sennit::delta_rule::hopper::gdn
