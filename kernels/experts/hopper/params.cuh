#pragma once

#include "experts/params.cuh"

namespace sennit::experts::hopper {

// Two warpgroups multiply, and the third loads.
constexpr int kGroupedThreads = 384;
constexpr int kTileColumns = 256;
constexpr int kGroupedBytes = 225 * 1024;

// A map's coordinates are a column, a row and an expert. A factor's box is a panel, and a gathered one has no map.
struct Term {
  TensorMap a;
  TensorMap b;
  TensorMap b_up;  // for a gated unit, whose b is the gate's weight
  int32_t depth;
};

// The boxes of the other maps have 16 rows. Without a gate, the one projection stands in the gate's place.
struct GroupedParams {
  Term terms[2];  // A dense product may add a second, such as an adapter's.
  TensorMap out;
  TensorMap gate;  // written: the projections in a forward, and their gradients in a backward
  TensorMap up;
  TensorMap saved_gate;  // read in a backward
  TensorMap saved_up;
  GroupedProduct product;
  ExpertUnit unit;
  int32_t* tickets;  // starts at 0
};

}  // namespace sennit::experts::hopper
