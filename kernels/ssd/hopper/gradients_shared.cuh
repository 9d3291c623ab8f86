// What the warps of the gradient kernel share. A run is the part of a sequence that lies in the block's window. Its
// tiles start at its first token, and come in two halves of 64 tokens.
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
  int row, window, group, slice, part;
  int first_slab, slabs;
  int begin, length;
  bool enters, leaves;  // whether the run touches the window's start, and its end
};

struct GradientStage {
  Panel x[2], dy[2];
  Panel state, d_state;
};

// What the workers need of each token, and what they find out about it. With V = dY X^T and Z = V * L * G below the
// diagonal, whose three blocks are numbered as the warpgroups that own them:
struct alignas(16) TokenSums {
  float level[kWindow], step[kWindow];
  float late[kWindow];          // e <dy, S C>, plus the row's sum of Z * d in its diagonal block
  float crossing[kChunk];       // the row's sum of Z * d in the other block
  float carried[kWindow];       // w <x, dS B>
  float own[kWindow];           // V's diagonal
  float columns[3][4][kChunk];  // each warp's sums of Z's columns
  float through[8];             // each warp's share of <S, dS>
};

struct GradientShared {
  GradientStage stages[kGradientStages];
  Panel b[2], c[2];
  Panel scores[3];  // G, and at the end its gradient
  TokenSums sums[kGradientStages];
  alignas(16) float own_scores[kWindow];  // G's diagonal
  Job job;
  Mbarrier loaded[kGradientStages];  // the tiles have arrived
  Mbarrier ready[kGradientStages];   // levels and steps are written, and what lies outside the run is zeros
  Mbarrier done[kGradientStages];    // the sums are written, and the tiles are free
  Mbarrier group_loaded;             // B and C
};
static_assert(sizeof(GradientShared) <= kLargeSharedBytes);

// Moves the job on to the run that begins at `begin`.
SENNIT_DEVICE void enter_run(Job& job, const SsdGradientParams& p, int begin) {
  const int limit = min((job.window + 1) * kWindow, p.sizes.tokens), end = sequence_end(p.marks, job.row, begin, limit);
  job.begin = begin, job.length = end - begin;
  job.enters = begin == job.window * kWindow, job.leaves = end == limit;
}

// Calls work(run, first_turn) for each run. Turns count the slabs of all runs, and take the stages in turn.
template <class Work>
SENNIT_DEVICE void for_runs(GradientShared& shared, const SsdGradientParams& p, Work work) {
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
