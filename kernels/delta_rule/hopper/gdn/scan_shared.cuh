// A scan's shared memory. A chunk passes through it in three turns: it loads, gets its P and T, and meets the state.
#pragma once

#include "delta_rule/hopper/gdn/records.cuh"
#include "delta_rule/hopper/gdn/strip.cuh"

namespace sennit::delta_rule::hopper::gdn {

// Named barriers.
constexpr int kScoresBarrier = 1, kDiagonalBarrier = 2, kInverseBarrier = 3;

// A summary finds what a piece does to the state, or to its gradient.
enum Job { kForward, kSummary, kBackward, kBackwardSummary };

SENNIT_DEVICE constexpr bool backwards(Job job) { return job == kBackward || job == kBackwardSummary; }

// Each half of the channels has q's 64 rows and then k's, so that one product can read both.
struct Keys {
  Tile halves[2];

  SENNIT_DEVICE Panel& q(int half = 0) { return halves[half].panels[0]; }
  SENNIT_DEVICE Panel& k(int half = 0) { return halves[half].panels[1]; }
};

// q or k as an operand. One that starts at q may run on into k.
SENNIT_DEVICE Operand<kSumMajor, 2 * kChunk> over_channels(const Panel& first) { return {shared_address(&first)}; }
SENNIT_DEVICE Operand<kOuterMajor, 2 * kChunk> over_tokens(const Panel& first) { return {shared_address(&first)}; }

// The parts of a product with both.
SENNIT_DEVICE Blocks& with_q(Block (&both)[8]) { return reinterpret_cast<Blocks&>(both[0]); }
SENNIT_DEVICE Blocks& with_k(Block (&both)[8]) { return reinterpret_cast<Blocks&>(both[4]); }

struct Squares {
  Panel inverse, scores;  // T and P
};

struct Barriers {
  Mbarrier keys;         // q and k have come, and so have the gates or, backwards, all factors
  Mbarrier values;       // x has come
  Mbarrier half_scored;  // the last 32 rows of -A are written
  Mbarrier scored;       // the factors, P and -A are written, and the rows past the sequence's end are zeros
  Mbarrier ready;        // T has replaced -A
  Mbarrier done;         // the results are written, and nothing else is needed any more

  SENNIT_DEVICE void init() {
    mbarrier_init(keys, 1), mbarrier_init(values, 1), mbarrier_init(half_scored, 4);
    mbarrier_init(scored, 4), mbarrier_init(ready, 3), mbarrier_init(done, 8);
  }
};

constexpr int kStages = 3;

// Chunks take each array's entries in turn. The backward has a layout of its own.
template <Job J>
struct Shared {
  Keys keys[kStages];
  Tile x[kStages];  // and then out
  Squares squares[2];
  Tile outgoing[2];                   // what the forward saves. Each warp has 16 rows to itself.
  ChunkFactors factors[kStages + 1];  // the gates come a turn before a stage is filled
  Barriers barriers[kStages];
  Walk walk;
  int key_head;
  uint32_t turns;
};
static_assert(sizeof(Shared<kForward>) <= kScanSharedBytes);

// A summary's turns are short, so it works further ahead.
template <>
struct Shared<kSummary> {
  Keys keys[5];  // with v in the place of q
  Squares squares[3];
  ChunkFactors factors[6];
  Barriers barriers[5];
  Walk walk;
  int key_head;
  uint32_t turns;
};
static_assert(sizeof(Shared<kSummary>) <= kScanSharedBytes);

// The block's place in its walk, and what the chunk there uses.
template <Job J>
struct Turn {
  Shared<J>& shared;
  uint32_t count;

  template <class T, int Count>
  SENNIT_DEVICE T& among(T (&entries)[Count]) const {
    return entries[count % Count];
  }

  SENNIT_DEVICE Keys& keys() const { return among(shared.keys); }
  SENNIT_DEVICE Tile& x() const { return among(shared.x); }
  SENNIT_DEVICE ChunkFactors& factors() const { return among(shared.factors); }
  SENNIT_DEVICE auto& barriers() const { return among(shared.barriers); }
  SENNIT_DEVICE Squares& squares() const { return among(shared.squares); }
  SENNIT_DEVICE int chunk() const { return J != kForward ? shared.turns - 1 - count : count; }
  SENNIT_DEVICE int tokens() const { return shared.walk.tokens_in(chunk()); }
  SENNIT_DEVICE Place place() const { return shared.walk.place(chunk()); }
  SENNIT_DEVICE ChunkHistory& history(const GdnScanParams& p) const {
    return static_cast<ChunkHistory*>(p.history)[shared.walk.record(p.inputs, chunk())];
  }

  static constexpr uint32_t kBarrierSets = sizeof(Shared<J>::barriers) / sizeof(Shared<J>::barriers[0]);
  static constexpr uint32_t kSquareSets = sizeof(Shared<J>::squares) / sizeof(Squares);

  // Waits at one of this turn's barriers.
  SENNIT_DEVICE void wait(Mbarrier& barrier) const { mbarrier_wait(barrier, count / kBarrierSets % 2); }
  template <class Set>
  SENNIT_DEVICE void wait(Mbarrier Set::* barrier) const {
    wait(barriers().*barrier);
  }

  // Waits until the state has left the chunk that came `turns` earlier, if one did.
  SENNIT_DEVICE void wait_for_earlier(int turns) const {
    Turn{shared, count + 2 * kBarrierSets - turns}.wait(&Barriers::done);
  }
};

}  // namespace sennit::delta_rule::hopper::gdn
