// The backward's shared memory, and the copies that fill it. Most tiles serve twice in a chunk.
#pragma once

#include "delta_rule/hopper/chunk.cuh"

namespace sennit::delta_rule::hopper {

struct BackwardShared {
  Tile q[2], k[2], g[2];  // the inputs, and in their place dq, dk and dg; they alternate between chunks
  Tile d_o;
  Tile errors;  // E
  union {
    Tile state[2];         // S as [K, V], 64 channels in each
    float d_b[8][kChunk];  // then each warp's share of db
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

  Mbarrier inputs_loaded[2], scan_loaded, errors_loaded, state_loaded;
};
static_assert(sizeof(BackwardShared) <= kScanSharedBytes);

// The copies for one block. Steps count chunks from the segment's end, and a step past the first chunk loads nothing.
struct Loader {
  BackwardShared& shared;
  const ScanBackwardParams& p;
  const Walk& walk;

  SENNIT_DEVICE int chunk(int step) const { return walk.chunks() - 1 - step; }
  SENNIT_DEVICE const ChunkRecord& record(int step) const {
    return static_cast<const ChunkRecord*>(p.records)[walk.record(p.inputs, chunk(step))];
  }

  SENNIT_DEVICE void inputs(int step) const {
    if (chunk(step) < 0) return;
    const int stage = step % 2;
    load_inputs(shared.q[stage], shared.k[stage], shared.g[stage], p.inputs, walk.place(chunk(step)),
                shared.inputs_loaded[stage], sizeof(ChunkScalars));
    bulk_load(shared_address(&shared.scalars[stage]), &record(step).scalars, sizeof(ChunkScalars),
              shared.inputs_loaded[stage]);
  }

  // dO, P and T.
  SENNIT_DEVICE void scan(int step) const {
    if (chunk(step) < 0) return;
    mbarrier_arrive_expecting(shared.scan_loaded, sizeof(Tile) + sizeof(shared.squares));
    load_tile(shared.d_o, p.d_o, walk.place(chunk(step)), shared.scan_loaded);
    bulk_load(shared_address(shared.squares), record(step).scores, sizeof(shared.squares), shared.scan_loaded);
  }

  // Their tiles are free only just before they are needed, so they come as far as the L2 cache early.
  SENNIT_DEVICE void prefetch_scan(int step) const {
    if (chunk(step) < 0) return;
    prefetch_tile(p.d_o, walk.place(chunk(step)));
    bulk_prefetch(record(step).scores, sizeof(shared.squares));
  }

  SENNIT_DEVICE void errors(int step) const {
    if (chunk(step) < 0) return;
    mbarrier_arrive_expecting(shared.errors_loaded, sizeof(Tile));
    bulk_load(shared_address(&shared.errors), record(step).errors, sizeof(Tile), shared.errors_loaded);
  }

  SENNIT_DEVICE void prefetch_state(int step) const {
    if (chunk(step) >= 0) bulk_prefetch(record(step).state, sizeof(shared.state));
  }

  SENNIT_DEVICE void state(int step) const {
    if (chunk(step) < 0) return;
    mbarrier_arrive_expecting(shared.state_loaded, sizeof(shared.state));
    bulk_load(shared_address(shared.state), record(step).state, sizeof(shared.state), shared.state_loaded);
  }
};

}  // namespace sennit::delta_rule::hopper
