// A scan's shared memory. A chunk passes through it in three turns: it loads, gets its P and T, and meets the state.
#pragma once

#include "delta_rule/hopper/gdn/records.cuh"

namespace sennit::delta_rule::hopper::gdn {

constexpr int kStages = 3;
constexpr int kFactorSlots = 5;  // the gates come a turn before a stage is filled, and are stored after it is free

// Named barriers.
constexpr int kScoresBarrier = 1, kDiagonalBarrier = 2, kInverseBarrier = 3;

// A summary finds what a piece does to the state. Backwards that is the whole scan, less its stores.
enum Job { kForward, kSummary, kBackward };

// Each half of the channels has q's 64 rows and then k's, so that one product can read both.
struct Stage {
  Tile halves[2];
  Tile x;  // and then out

  SENNIT_DEVICE Panel& q(int half = 0) { return halves[half].panels[0]; }
  SENNIT_DEVICE Panel& k(int half = 0) { return halves[half].panels[1]; }
};

// q or k as an operand. One that starts at q may run on into k.
SENNIT_DEVICE Operand<kSumMajor, 2 * kChunk> over_channels(const Panel& first) { return {shared_address(&first)}; }
SENNIT_DEVICE Operand<kOuterMajor, 2 * kChunk> over_tokens(const Panel& first) { return {shared_address(&first)}; }

// The parts of a product with both.
using Blocks = Block[4];
SENNIT_DEVICE Blocks& with_q(Block (&both)[8]) { return reinterpret_cast<Blocks&>(both[0]); }
SENNIT_DEVICE Blocks& with_k(Block (&both)[8]) { return reinterpret_cast<Blocks&>(both[4]); }

struct Squares {
  Panel inverse, scores;  // T and P
};

struct StageBarriers {
  Mbarrier keys;    // q, k and the gates have come
  Mbarrier values;  // x has come
  Mbarrier scored;  // the factors, P and -A are written, and the rows past the sequence's end are zeros
  Mbarrier ready;   // T has replaced -A
  Mbarrier done;    // out is written, and nothing else is needed any more
};

struct ScanShared {
  Stage stages[kStages];
  Squares squares[2];
  Tile outgoing[2];  // what the scan saves. Each warp has 16 rows to itself.
  ChunkFactors factors[kFactorSlots];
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
  SENNIT_DEVICE ChunkFactors& factors() const { return shared.factors[count % kFactorSlots]; }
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
