// The gradients of a chunk's gates, from the sums of its paths. One warp finds them, and a lane has two neighbouring
// tokens.
#pragma once

#include "delta_rule/chunks/token_pairs.cuh"
#include "delta_rule/hopper/gdn/backward_shared.cuh"

namespace sennit::delta_rule::hopper::gdn {

// `shares` gathers the lane's parts of ddt_bias and dA_log.
SENNIT_DEVICE void write_gate_gradients(float (&shares)[2], const GdnBackwardParams& p, const BackwardTurn& turn) {
  const Recurrence& in = p.scan.inputs;
  const ChunkFactors& factors = turn.factors();
  const PathSums& sums = turn.among(turn.shared.sums);
  const auto own = [slot = column_slot(2 * lane_index())](const float* slots, int i) {
    return reinterpret_cast<const Vector<float, 2>*>(slots + slot)->at[i];
  };
  float ending[2], stored[2], db[2], da[2];
  const float through = sum_lanes<1, 32>(own(sums.through, 0) + own(sums.through, 1));
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    float arriving = own(sums.entering[0], i) + own(sums.entering[1], i);
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      arriving += own(sums.arriving[0][block], i) + own(sums.arriving[1][block], i);
    }
    const float leaving = own(sums.leaving[0], i) + own(sums.leaving[1], i);
    const float to_end = fast_exp2(factors.level[kChunk - 1] - own(factors.level, i));
    const float written = (own(sums.written[0], i) + own(sums.written[1], i)) * to_end;
    ending[i] = arriving - leaving * own(factors.step, i);
    stored[i] = written * own(factors.step, i);
    db[i] = (leaving + own(sums.own, i) + written) * own(factors.k_norm, i);
  }
  sum_crossing_paths(da, ending, stored, through * factors.decay);

#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = 2 * lane_index() + i;
    if (token >= turn.tokens()) continue;
    const int64_t index = turn.shared.walk.row(in, turn.chunk()) + token * in.value_heads;
    const float dg = da[i] * own(factors.gate_slope, i);
    store_float(p.dg.data, index, p.dg.dtype, dg);
    store_float(p.d_beta.data, index, p.d_beta.dtype, db[i] * own(factors.beta_slope, i));
    shares[0] += dg, shares[1] += da[i] * own(factors.a_log_slope, i);
  }
}

}  // namespace sennit::delta_rule::hopper::gdn
