// Turns a head's sums into dg and dbeta. The gradient of a token's log decay adds up the paths that cross it. One warp
// does it, with two neighbouring tokens in each lane.
#pragma once

#include "delta_rule/hopper/gdn/gradients_shared.cuh"
#include "tiles/lanes.cuh"
#include "tiles/runs.cuh"

namespace sennit::delta_rule::hopper::gdn {

SENNIT_DEVICE void write_gate_gradients(const TokenSums& sums, const ChunkFactors& factors, const GdnGradientParams& p,
                                        const Task& task, int member) {
  const Recurrence& in = p.inputs;
  const int first_slot = column_slot(2 * lane_index());
  float ending[2], stored[2], db[2], through = 0.0f;
#pragma unroll
  for (int warp = 0; warp < 8; ++warp) through += sums.through[warp];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int slot = first_slot + i;
    float leaving = 0.0f;
#pragma unroll
    for (int warp = 0; warp < 8; ++warp) leaving += sums.leaving[warp][slot];
    const float to_end = fast_exp2(factors.level[kChunk - 1] - factors.level[slot]);
    const float written = (sums.written[0][slot] + sums.written[1][slot]) * to_end;
    ending[i] = sums.arriving[0][slot] + sums.arriving[1][slot] - leaving * factors.step[slot];
    stored[i] = written * factors.step[slot];
    db[i] = (leaving + sums.own[slot] + written) * factors.k_norm[slot];
  }
  const float later = sum_after_lane(ending[0] + ending[1]) + ending[1];
  const float earlier = sum_before_lane(stored[0] + stored[1]) + through * factors.decay;
  const float da[2] = {later + ending[0] + earlier, later + earlier + stored[0]};

  float shares[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = 2 * lane_index() + i, slot = first_slot + i;
    if (token >= task.place.tokens) continue;
    const int64_t index = dense_index(in, task.place, token, in.value_heads, task.head(in, member));
    const float dg = da[i] * factors.gate_slope[slot];
    store_float(p.dg.data, index, p.dg.dtype, dg);
    store_float(p.d_beta.data, index, p.d_beta.dtype, db[i] * factors.beta_slope[slot]);
    shares[0] += dg, shares[1] += da[i] * factors.a_log_slope[slot];
  }
  if (!p.gate_sums) return;
  for (float& share : shares) share = sum_lanes<1, 32>(share);
  if (lane_index() == 0) write_floats(p.gate_sums + 2 * task.record(in, member), shares);
}

}  // namespace sennit::delta_rule::hopper::gdn
