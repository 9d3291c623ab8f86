// The backward's shared memory. Most tiles serve twice in a chunk.
#pragma once

#include "delta_rule/hopper/chunk.cuh"
#include "primitives/barrier.cuh"

namespace sennit::delta_rule::hopper {

// A lane's fragment of S dO^T or S dV^T for one block of tokens. Once read, the first gives way to the warp's share of
// db.
union Parked {
  Vector<uint32_t, 4> lanes[32];
  float d_b[16];
};

struct BackwardShared {
  Tile q[2], k[2], g[2];  // the inputs, and in their place dq, dk and dg; they alternate between chunks
  Tile d_o;
  Tile errors;  // E
  union {
    Tile state[2];           // S as [K, V], 64 channels in each
    Parked parked[8][4][2];  // then, for each warp and block, what is found from it
  };
  union {
    Tile d_state[2];  // Z, the gradient of the state that leaves the chunk, laid out like S
    Tile d_unit[2];   // then dq and dk before the norm's projection
  };
  union {
    Tile Ws;
    Tile d_v;
  };
  Panel squares[2];  // P and T, and in their place dP and dA
  ChunkScalars scalars[2];
  alignas(16) float own[kChunk];  // <dO, E> for each token, placed by column_slot()

  Walk walk;
  Mbarrier inputs_loaded[2], scan_loaded, errors_loaded, state_loaded;
  Mbarrier units_read;
};
static_assert(sizeof(BackwardShared) <= kScanSharedBytes);

// Steps count chunks from the segment's end.
SENNIT_DEVICE int chunk_at(const Walk& walk, int step) { return walk.chunks() - 1 - step; }

SENNIT_DEVICE const ChunkRecord& record_at(const ScanBackwardParams& p, const Walk& walk, int step) {
  return static_cast<const ChunkRecord*>(p.records)[walk.record(p.inputs, chunk_at(walk, step))];
}

// Named barriers: of the eight working warps, of the copying warpgroup, and where the first hand d_unit to the second.
constexpr int kWorkersBarrier = 1, kCopiersBarrier = 2, kUnitsBarrier = 3;

SENNIT_DEVICE void sync_workers() { sync_named(kWorkersBarrier, 256); }

}  // namespace sennit::delta_rule::hopper
