// The running sum of a chunk's log decays.
#pragma once

#include "delta_rule/activations.cuh"
#include "delta_rule/hopper/gdn/records.cuh"
#include "tiles/lanes.cuh"
#include "tiles/runs.cuh"

namespace sennit::delta_rule::hopper::gdn {

// One warp, whose lanes each have the gates of two neighbouring tokens. Decode repeats these bits, so the compiler is
// not left to choose which product it fuses.
SENNIT_DEVICE void sum_levels(ChunkFactors& to, const Gate (&gates)[2]) {
  const float first = gates[0].log_decay, both = fmaf(first, kLog2E, gates[1].log_decay * kLog2E);
  const float before = sum_before_lane(both);
  write_floats(to.level + column_slot(2 * lane_index()), {fmaf(first, kLog2E, before), before + both});
  (lane_index() == 31 ? to.decay : to.zeros[lane_index()]) = lane_index() == 31 ? fast_exp2(before + both) : 0.0f;
}

}  // namespace sennit::delta_rule::hopper::gdn
