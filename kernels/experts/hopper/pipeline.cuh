// The shared memory of the grouped product: a ring of stages from the loading warpgroup to the two that multiply, and
// strips through which each of their warps stores its own 16 rows.
#pragma once

#include "experts/hopper/params.cuh"
#include "experts/job.cuh"
#include "primitives/barrier.cuh"
#include "primitives/copy_arrival.cuh"
#include "tiles/transfer.cuh"

namespace sennit::experts::hopper {

// What becomes of a tile's sums.
enum Ending { kStore, kUnit, kUnitBackward };

// A dense product has no schedule: all rows are those of one expert, and there are no scales.
template <int Form, int Gather, Ending End, bool Dense = false>
struct Kind {
  static constexpr int kForm = Form, kGather = Gather;
  static constexpr Ending kEnding = End;
  static constexpr bool kDense = Dense;
};

constexpr int kStages = 4;
constexpr int kWorkerWarps = 8;
constexpr int kLoaders = 128;
// Every job takes a stage, so the loaders are never this many jobs ahead.
constexpr int kJobs = 2 * kStages;

// 64 values of the summed index.
struct Stage {
  Panel a[kTileRows / 64];
  Panel b[kTileColumns / 64];
};

// 16 rows of a panel.
struct alignas(1024) Strip {
  Vector<uint32_t, 4> pieces[16][8];
};

struct Shared {
  Stage stages[kStages];
  Strip strips[kWorkerWarps][2];
  Mbarrier full[kStages], empty[kStages];
  Mbarrier fetched[kWorkerWarps];  // for loads into the strips
  Job jobs[kJobs];                 // whoever has waited for a job's first stage may read it
};
static_assert(sizeof(Shared) == kGroupedBytes);

// A place in the ring.
struct Turn {
  uint32_t count = 0;

  SENNIT_DEVICE int stage() const { return count % kStages; }
  SENNIT_DEVICE int parity() const { return count / kStages % 2; }
};

// The columns of the result that a tile gives. A gated unit's is half gate and half up.
template <class K>
SENNIT_DEVICE int tile_width(const GroupedParams& p) {
  return K::kEnding == kUnit && p.unit.gated ? kTileColumns / 2 : kTileColumns;
}

}  // namespace sennit::experts::hopper
