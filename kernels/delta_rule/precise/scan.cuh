// The precise scans. They go 16 tokens at a time, and every product whose result returns to the state has operands of
// 16 bits. A block takes 64 values of a head, held as in portable/chunked/scan_steps.cuh.
#pragma once

#include "delta_rule/precise/gdn_steps.cuh"
#include "delta_rule/precise/kda_steps.cuh"
#include "delta_rule/recurrence/marks.cuh"

namespace sennit::delta_rule::portable {

// Adds channel block c's share of state rows^T, for rows that are the sum of their parts. With two sums, fewer
// products wait for each other.
template <class Rows>
SENNIT_DEVICE void read_state(Block (&sums)[2], const SplitBlock& state, const Rows& rows, int step, int c,
                              const Recurrence& in) {
  SplitBlock y;
  const bool split = load_parts<false>(y, rows, step, c, in);
  multiply(sums[0], state.high, y.high), multiply(sums[1], state.low, y.high);
  if (split) multiply(sums[1], state.high, y.low);
}

// state += x rows
template <int Blocks, class Rows>
SENNIT_DEVICE void feed_state(Block (&state)[Blocks], const Block& x, const Rows& rows, int step,
                              const Recurrence& in) {
  SplitBlock left, y;
  left.assign(x);
#pragma unroll
  for (int c = 0; c < Blocks; ++c) {
    if (ends_before(c, in)) break;
    const bool split = load_parts<true>(y, rows, step, c, in);
    multiply(state[c], left.low, y.high), multiply(state[c], left.high, y.high);
    if (split) multiply(state[c], left.high, y.low);
  }
}

// E = T (V - Ks S)      o = Qs S + P E      S <- S * decay + Ws^T E      x brings V, and leaves with o.
template <class Stage>
SENNIT_DEVICE void step_forward(Block (&S)[Stage::kBlocks], Fragment& x, const Stage& stage, int step,
                                const SavedStrip& saved, const Recurrence& in) {
  const StepSquares& squares = stage.squares[step];
  Block recalled[2] = {}, o = {}, rest, errors = {};
  SplitBlock split;
#pragma unroll
  for (int c = 0; c < Stage::kBlocks; ++c) {
    if (ends_before(c, in)) break;
    Fragment y;
    split.assign(S[c]);
    read_state(recalled, split, stage.k, step, c, in);
    load_right(y, stage.q, step, c), multiply(o, split.high, y);
    stage.decay(S[c], step, c);
  }
#pragma unroll
  for (int e = 0; e < 8; ++e) rest[e] = recalled[0][e] + recalled[1][e];
  weigh_columns(rest, stage.factors.k_read, step), weigh_columns(o, stage.factors.q_read, step);
#pragma unroll
  for (int e = 0; e < 8; ++e) rest[e] = element(x, e) - rest[e];
  split.assign(rest), multiply(errors, split, squares.inverse.right<false>());
  split.assign(errors), multiply(o, split, squares.scores.right<false>());
  weigh_columns(errors, stage.factors.write, step), feed_state(S, errors, stage.w(), step, in);
  pack(x, o);
  saved.store_errors(step, split.high);
}

// dV = T^T (P^T dO + Ws Z)      Z <- Z * decay + Qs^T dO - Ks^T dV      x brings dO, and leaves with dV.
template <class Stage>
SENNIT_DEVICE void step_back(Block (&Z)[Stage::kBlocks], Fragment& x, const Stage& stage, int step,
                             const Recurrence& in) {
  const StepSquares& squares = stage.squares[step];
  Block recalled[2] = {}, d_errors, dV = {}, read;
  SplitBlock split;
  Fragment weighted;
  unpack(read, x), weigh_columns(read, stage.factors.q_read, step), pack(weighted, read);
#pragma unroll
  for (int c = 0; c < Stage::kBlocks; ++c) {
    if (ends_before(c, in)) break;
    Fragment y;
    split.assign(Z[c]);
    read_state(recalled, split, stage.w(), step, c, in);
    stage.decay(Z[c], step, c);
    load_right_transposed(y, stage.q, step, c), multiply(Z[c], weighted, y);
  }
#pragma unroll
  for (int e = 0; e < 8; ++e) d_errors[e] = recalled[0][e] + recalled[1][e];
  weigh_columns(d_errors, stage.factors.write, step);
  const SplitBlock P = squares.scores.right<true>();
  multiply(d_errors, x, P.low), multiply(d_errors, x, P.high);
  split.assign(d_errors), multiply(dV, split, squares.inverse.right<true>());
  pack(x, dV);
#pragma unroll
  for (int e = 0; e < 8; ++e) dV[e] = -dV[e];
  weigh_columns(dV, stage.factors.k_read, step), feed_state(Z, dV, stage.k, step, in);
}

// Entry `entry` of a stack of states, which may be null.
template <class T>
struct StateEntry {
  T* states;
  int entry;
};

// What a scan or the gradients of a chunk may take of the shared memory.
constexpr int kTaskBytes = kPreciseSharedBytes - 128;

// Each of the first four warps prepares one step of every chunk, and the other four take the state through them all.
// A step has two barriers, at which its preparer meets those four: when it is ready, and when it has been used.
template <class Preparer, bool Reverse>
struct PreciseScan {
  using Prepared = typename Preparer::Shared;
  using Strip = Block[Preparer::kBlocks];
  struct Shared {
    Panel source;
    Prepared prepared;
  };
  static_assert(sizeof(Panel) + sizeof(Prepared) <= kTaskBytes && kGradientBytes <= kTaskBytes);
  static constexpr int kReady = 1, kUsed = kReady + kStepsInChunk, kMeeting = 32 * (1 + kScanWarps);

  const StripWalk& walk;
  Shared& shared = shared_memory<Shared>();

  // For a walk that has tokens. factors(chunk) and saved(chunk) say where a chunk's records are, or are null. The
  // second gives the first of the head's strips.
  template <class Factors, class Saved>
  SENNIT_DEVICE void run(StateEntry<const float> first, StateEntry<float> last, Factors factors, Saved saved) const {
    if (warp_index() < kStepsInChunk) return prepare(factors);
    walk.load_source(shared.source, walk.chunk_at(0)), copy_commit();
    Strip state;
    walk.load_state(state, first.states, first.entry);
#pragma unroll 1
    for (int turn = 0; turn < walk.chunks; ++turn) advance(state, turn, walk.saved_in(saved(walk.chunk_at(turn))));
    copy_wait<0>();
    walk.store_state(state, last.states, last.entry);
  }

 private:
  template <class Factors>
  SENNIT_DEVICE void prepare(Factors factors) const {
    Preparer preparer(walk, shared.prepared);
#pragma unroll 1
    for (int turn = 0; turn < walk.chunks; ++turn) {
      const Span chunk = walk.chunk_at(turn);
      preparer.template prepare<Reverse>(turn, chunk, walk.chunk_at(turn + 1), factors(chunk), [&] {
        if (turn > 0) sync_named(kUsed + walk.warp, kMeeting);
      });
      arrive_named(kReady + walk.warp, kMeeting);
    }
  }

  SENNIT_DEVICE void advance(Strip& state, int turn, const SavedStrip& saved) const {
    const Recurrence& in = walk.in;
    const Span chunk = walk.chunk_at(turn);
    walk.store_intermediate_state(state, chunk);
    if (saved.keys) {
      Fragment rounded[Preparer::kBlocks];
      pack_all(rounded, state), saved.store_state(rounded);
    }
    Fragment x[kStepsInChunk];  // in the order of their use
    copy_wait<0>();
    sync_warp();
#pragma unroll
    for (int n = 0; n < kStepsInChunk; ++n) load_transposed(x[n], shared.source, step_at(n), walk.warp);
    sync_warp();
    walk.load_source(shared.source, walk.chunk_at(turn + 1)), copy_commit();
    const ResultStrip result(walk.p.result, in, chunk, in.value_heads, walk.head, in.value_size, walk.strip);
    const auto& stage = shared.prepared.stage(turn);
#pragma unroll 1
    for (int n = 0; n < kStepsInChunk; ++n) {
      const int step = step_at(n);
      Fragment y[1] = {{x[0][0], x[0][1], x[0][2], x[0][3]}};
#pragma unroll
      for (int i = 0; i < 4 * (kStepsInChunk - 1); ++i) x[i / 4][i % 4] = x[i / 4 + 1][i % 4];
      sync_named(kReady + step, kMeeting);
      if constexpr (Reverse) {
        step_back(state, y[0], stage, step, in);
      } else {
        step_forward(state, y[0], stage, step, saved, in);
      }
      if (turn + 1 < walk.chunks) arrive_named(kUsed + step, kMeeting);
      result.store(y, step);
    }
  }

  static SENNIT_DEVICE int step_at(int n) { return Reverse ? kStepsInChunk - 1 - n : n; }
};

SENNIT_DEVICE uint8_t* record_of(const Records& records, const Recurrence& in, const Span& chunk, int head) {
  return records.data ? records.data + record_index(in, chunk, head) * records.stride : nullptr;
}

}  // namespace sennit::delta_rule::portable
