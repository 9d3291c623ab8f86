#pragma once

#include "experts/params.cuh"

namespace sennit::experts::hopper {

// Two warpgroups multiply, and the third loads.
constexpr int kGroupedThreads = 384;
constexpr int kTileColumns = 256;
constexpr int kGroupedBytes = 225 * 1024;

// A map's coordinates are a column, a row, gate or up, and an expert. All boxes have 64 columns.
struct GroupedParams {
  TensorMap a;          // unless gathered. A box has 64 rows.
  TensorMap b;          // unless gathered. A box is a whole step if it sums over columns, and else has 64 rows.
  TensorMap out;        // a box has 16 rows
  TensorMap projected;  // likewise: `projected` in a forward, and its gradient in a backward
  TensorMap saved;      // `projected` in a backward. A box has a tile's rows, of both gate and up.
  GroupedProduct product;
  ExpertUnit unit;
  int32_t* tickets;  // starts at 0
};

}  // namespace sennit::experts::hopper
