// The tiles of dS that the pass over keys leaves for the pass that gives dQ, in a dense causal batch.
//
// A tile is a panel of 64 keys by 64 queries, and a head has a triangle of them. Within a row the queries are
// shuffled, so that a lane stores whole pieces.
#pragma once

#include "attention/hopper/strip.cuh"
#include "attention/hopper/work.cuh"

namespace sennit::attention::hopper {

// For a query head of this launch.
SENNIT_DEVICE uint8_t* stored_tile(const PassParams& p, int head, int first_query, int first_key) {
  const uint32_t tiles = tiles_of(p.batch.queries, 64), row = tiles_of(first_query, 64);
  return p.d_scores +
         (head * (tiles * (tiles + 1) / 2) + row * (row + 1) / 2 + tiles_of(first_key, 64)) * sizeof(Panel);
}

// Stores a warp's 16 keys.
SENNIT_DEVICE void store_tile(uint8_t* tile, int row_block, const Fragment (&x)[4]) {
  const int lane = lane_index();
  auto* row = reinterpret_cast<Vector<uint32_t, 4>*>(tile) + (16 * row_block + lane / 4) * 8;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int r = i / 2, b = i % 2 * 2;
    row[64 * r + ((2 * b + lane % 4) ^ lane / 4)] = {x[b][r], x[b][r + 2], x[b + 1][r], x[b + 1][r + 2]};
  }
}

// The query that has this place in a row.
SENNIT_DEVICE int stored_query(int place) { return (place & 33) | (place & 6) << 2 | (place & 24) >> 2; }

}  // namespace sennit::attention::hopper
