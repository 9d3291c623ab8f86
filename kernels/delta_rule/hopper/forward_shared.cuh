// What the forward's warpgroups hand to each other. Whatever has two copies alternates between chunks.
#pragma once

#include "delta_rule/hopper/chunk.cuh"
#include "delta_rule/hopper/factor_tables.cuh"

namespace sennit::delta_rule::hopper {

struct ForwardShared {
  Tile q[2], k[2], g[2];  // the inputs, and in their place Q, K and W
  Tile values[2];         // V, and in its place V - Ks S and then E
  Tile state[2];          // S as [K, V], 64 channels in each
  Tile o;                 // Qs, and in its place o
  Panel scores, inverse;  // P and T
  SteepScores steep_scores[8];
  FactorTables factors[2];
  TokenScalars scalars[2];
  float fraction[2][kHeadSize];  // the true state that enters a chunk is 2^fraction times S
  Vector<uint8_t, 8> steep[2];   // for each channel warp

  Walk walk;
  Mbarrier inputs_loaded[2], values_loaded[2];
  Mbarrier measured[2];   // the scalars are written, and the raw q and k have been read
  Mbarrier prepared[2];   // Q, K, W and their factors are written
  Mbarrier released[2];   // and have been read
  Mbarrier state_ready;   // the state that enters a chunk is written
  Mbarrier state_read;    // the query group has finished with it
  Mbarrier errors_ready;  // E is written
};
static_assert(sizeof(ForwardShared) <= kScanSharedBytes);

// Named barriers.
constexpr int kKeyBarrier = 1, kQueryBarrier = 2, kInverseBarrier = 3;

// Zeroes those of a warp's 16 rows that lie past the first `tokens`.
SENNIT_DEVICE void clear_own_tail(Tile& tile, int tokens, int warp) {
  if (tokens == kChunk) return;
  clear_rows(tile, max(tokens, 16 * warp), 16 * warp + 16, lane_index(), 32);
  sync_warp();
}

SENNIT_DEVICE ChunkRecord* record_of(const ScanForwardParams& p, const Walk& walk, int chunk) {
  return static_cast<ChunkRecord*>(p.records) + walk.record(p.inputs, chunk);
}

}  // namespace sennit::delta_rule::hopper
