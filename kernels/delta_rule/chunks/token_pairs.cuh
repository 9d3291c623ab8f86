// For a warp that serves a chunk's 64 tokens, with two neighbouring ones in each lane.
#pragma once

#include "tiles/lanes.cuh"
#include "tiles/runs.cuh"

namespace sennit::delta_rule {

// A head's g or beta. Past the chunk's `tokens` it repeats the last one's.
struct TokenPair {
  Element raw[2];

  SENNIT_DEVICE void fetch(const TokenRows& x, int batch, int first, int tokens, int head) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      raw[i].fetch(x.data, row_index(x, batch, first + min(2 * lane_index() + i, tokens - 1), head), x.dtype);
  }
};

// The gradient of a token's scalar log decay adds up the paths that cross it. `ending` has those that end at a token,
// less those that go from it to a later one. `stored` go from a token into the state that leaves, and `through` cross
// all.
SENNIT_DEVICE void sum_crossing_paths(float (&da)[2], const float (&ending)[2], const float (&stored)[2],
                                      float through) {
  const float later = sum_after_lane(ending[0] + ending[1]) + ending[1];
  const float earlier = sum_before_lane(stored[0] + stored[1]) + through;
  da[0] = later + ending[0] + earlier, da[1] = later + earlier + stored[0];
}

}  // namespace sennit::delta_rule
