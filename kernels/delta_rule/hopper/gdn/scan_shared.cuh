// A scan's shared memory. A chunk passes through it in three turns: it loads, gets its P and T, and meets the state.
#pragma once

#include "delta_rule/hopper/gdn/records.cuh"

namespace sennit::delta_rule::hopper::gdn {

constexpr int kStages = 3;

// Named barriers.
constexpr int kInverseBarrier = 1, kTailBarrier = 2, kEmptiedBarrier = 3;

// A summary finds what a piece does to the state. Backwards that is the whole scan, less its stores.
enum Job { kForward, kSummary, kBackward };

struct Stage {
  Tile q, k;
  Tile x;  // and then out
};

struct Squares {
  Panel inverse, scores;  // T and P
};

struct StageBarriers {
  Mbarrier keys;    // q, k and the gates have come
  Mbarrier values;  // x has come
  Mbarrier normed;  // the factors that depend on |k| are written
  Mbarrier ready;   // so are the rest and the squares, and the rows past the sequence's end are zeros
  Mbarrier done;    // out is written, and nothing else is needed any more
};

struct ScanShared {
  Stage stages[kStages];
  Squares squares[2];
  Tile outgoing[2];  // what the scan saves. Each warp has 16 rows to itself.
  ChunkFactors factors[kStages];
  StageBarriers barriers[kStages];
  Walk walk;
  bool stores;  // false in a summary, either way
};
static_assert(sizeof(ScanShared) <= kScanSharedBytes);

// The block's place in its walk, and what the chunk there uses.
struct Turn {
  ScanShared& shared;
  uint32_t count;

  SENNIT_DEVICE Stage& stage() const { return shared.stages[count % kStages]; }
  SENNIT_DEVICE ChunkFactors& factors() const { return shared.factors[count % kStages]; }
  SENNIT_DEVICE StageBarriers& barriers() const { return shared.barriers[count % kStages]; }
  SENNIT_DEVICE Squares& squares() const { return shared.squares[count % 2]; }
  SENNIT_DEVICE int chunk(Job job) const { return job == kBackward ? shared.walk.chunks() - 1 - count : count; }
  SENNIT_DEVICE int tokens(Job job) const { return shared.walk.tokens_in(chunk(job)); }

  SENNIT_DEVICE void wait(Mbarrier StageBarriers::* barrier) const {
    mbarrier_wait(barriers().*barrier, count / kStages % 2);
  }

  // Waits until the state has left the chunk that came `turns` earlier, if one did.
  SENNIT_DEVICE void wait_for_earlier(int turns) const {
    Turn{shared, count + 2 * kStages - turns}.wait(&StageBarriers::done);
  }
};

}  // namespace sennit::delta_rule::hopper::gdn
