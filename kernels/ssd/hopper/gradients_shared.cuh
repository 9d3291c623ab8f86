// What the warps of the gradient kernel share. A run is the part of a sequence that lies in the block's window. Its
// tiles start at its first token, and come in two halves of 64 tokens: the block's own, and the far one.
#pragma once

#include "primitives/barrier.cuh"
#include "ssd/hopper/marks.cuh"
#include "tiles/product.cuh"
#include "tiles/transfer.cuh"

namespace sennit::ssd::hopper {

constexpr int kGradientStages = 3;
constexpr int kWorkers = 384;
constexpr int kWorkerBarrier = 1;

// A block's share of the work, and the run that it has reached.
struct Job {
  int row, window, group, share, part;
  int half, first_slice;
  int first_slab, slabs;
  int begin, length;
  bool enters, leaves;  // whether the run touches the window's start, and its end
};

// dC and dB are found in the same way, each from its side's values, state and keys.
enum Side {
  kReading,  // dY, S, C
  kWriting,  // X, dS, B
};

// The side of the block's own tokens in their pairs with the far ones.
SENNIT_DEVICE int facing_side(int half) { return half == 1 ? kReading : kWriting; }

template <int Slices>
struct GradientStage {
  Panel values[2];
  Panel far_values;
  Panel states[2][Slices];
};

// What the workers need of the run's tokens, and what they find out about the block's own. With V = dY X^T and
// Z = V * L * G below the diagonal:
struct alignas(16) TokenSums {
  float level[kWindow], step[kWindow];
  float far_scale[kChunk];    // L between a far token and the run's middle, times its d if it writes; by column_slot()
  float recalled[2][kChunk];  // e <dy, S C> and w <x, dS B>
  float far_pairs[kChunk];    // the sum of Z over far tokens, times their d if they write
  float rows[kChunk];         // the sum of Z * d over earlier tokens of the half
  float columns[4][kChunk];   // each warp's sum of Z over later ones
  float own[kChunk];          // V's diagonal
  float through[4];           // each warp's share of <S, dS>
};

template <int Slices>
struct GradientShared {
  GradientStage<Slices> stages[kGradientStages];
  Panel keys[2][Slices];
  Panel far_keys[Slices];
  TokenSums sums[kGradientStages];
  alignas(16) float own_scores[kChunk];  // G's diagonal
  Job job;
  Mbarrier loaded[kGradientStages];  // the tiles have arrived
  Mbarrier ready[kGradientStages];   // levels and steps are written, and what lies outside the run is zeros
  Mbarrier done[kGradientStages];    // the sums are written, and the tiles are free
  Mbarrier keys_loaded;
};
static_assert(sizeof(GradientShared<2>) <= kLargeSharedBytes);

// How many of the run's tokens lie in a half or after it.
SENNIT_DEVICE int tokens_from(const Job& job, int half) { return max(job.length - kChunk * half, 0); }

// Moves the job on to the run that begins at `begin`.
SENNIT_DEVICE void enter_run(Job& job, const SsdGradientParams& p, int begin) {
  const int limit = min((job.window + 1) * kWindow, p.sizes.tokens), end = sequence_end(p.marks, job.row, begin, limit);
  job.begin = begin, job.length = end - begin;
  job.enters = begin == job.window * kWindow, job.leaves = end == limit;
}

// Calls work(run, first_turn) for each run. Turns count the slabs of all runs, and take the stages in turn.
template <class Shared, class Work>
SENNIT_DEVICE void for_runs(Shared& shared, const SsdGradientParams& p, Work work) {
#pragma unroll 1
  for (int run = 0;; ++run) {
    work(run, run * shuffle(shared.job.slabs, 0));
    if (shuffle(int(shared.job.leaves), 0)) return;
    sync_block();
    if (thread_index() == 0) enter_run(shared.job, p, shared.job.begin + shared.job.length);
    sync_block();
  }
}

}  // namespace sennit::ssd::hopper
