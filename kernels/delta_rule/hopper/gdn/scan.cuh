// What the gated delta rule's two scans share. A block walks one head of one segment, 64 tokens at a time. Two
// warpgroups each keep 64 rows of the fp32 [V, K] state, or of its gradient, in their accumulators. Two more find T and
// P.
//
// A sequence that was cut takes two passes. In the first, the piece where the scan starts runs from the true state,
// while those in the middle find their summaries. The chain joins them, and in the second pass all other pieces run.
#pragma once

#include "delta_rule/hopper/gdn/scan_squares.cuh"
#include "delta_rule/hopper/gdn/scan_steps.cuh"
#include "delta_rule/hopper/state.cuh"

namespace sennit::delta_rule::hopper::gdn {

// A StateView takes the accumulators' rows for keys. Here they are values, so each layout passes for the other.
template <class T>
SENNIT_DEVICE StateView<T> transposed(StateView<T> view) {
  return {view.data, !view.values_first};
}

SENNIT_DEVICE bool starts(const Walk& walk, Job job) { return job == kBackward ? walk.last() : walk.first(); }
SENNIT_DEVICE bool ends(const Walk& walk, Job job) { return job == kBackward ? walk.first() : walk.last(); }

SENNIT_DEVICE StateView<const float> start_state(const GdnScanParams& p, const Walk& walk, Job job) {
  if (starts(walk, job)) return transposed(caller_state(p.first_state, walk.state(p.inputs), p.values_first));
  if (p.first_pass) return {};
  return transposed(own_state<const float>(p.boundaries, walk.boundary(p.inputs, job == kBackward ? 1 : -1)));
}

SENNIT_DEVICE StateView<float> end_state(const GdnScanParams& p, const Walk& walk, Job job) {
  if (p.first_pass) return transposed(own_state(p.boundaries, walk.boundary(p.inputs, 0)));
  return transposed(caller_state(ends(walk, job) ? p.last_state : nullptr, walk.state(p.inputs), p.values_first));
}

// Returns whether the block has work in this pass.
SENNIT_DEVICE bool begin_scan(ScanShared& shared, const GdnScanParams& p, Job job) {
  const Walk walk{p.segments[blockIdx.x / p.inputs.value_heads], int(blockIdx.x % p.inputs.value_heads)};
  const int pieces = walk.segment.pieces;
  if (pieces == 0 || (p.first_pass ? ends(walk, job) : pieces > 1 && starts(walk, job))) return false;
  if (threadIdx.x == 0) {
    shared.walk = walk;
    shared.stores = !p.first_pass || starts(walk, job);
    for (StageBarriers& barriers : shared.barriers) {
      mbarrier_init(barriers.keys, 3);
      mbarrier_init(barriers.values, 1);
      mbarrier_init(barriers.scored, 4);
      mbarrier_init(barriers.ready, 4);
      mbarrier_init(barriers.done, 8);
    }
    fence_async_proxy();
  }
  sync_block();
  return true;
}

SENNIT_DEVICE void wait_for_chunk(const Turn& turn) {
  turn.wait(&StageBarriers::values);
  turn.wait(&StageBarriers::ready);
}

// Gives each warpgroup its role. `run_state` takes the number of turns and the warp.
template <Job J, class RunState>
SENNIT_DEVICE void run_scan(ScanShared& shared, const GdnScanParams& p, RunState run_state) {
  constexpr int kState = J == kSummary ? 208 : 184, kScores = J == kSummary ? 64 : 96;
  const int warp = warp_index();
  const uint32_t turns = shuffle(shared.walk.chunks(), 0);
  if (warp < 8) {
    grow_registers<kState>();
    run_state(turns, warp & 7);
  } else if (warp < 12) {
    shrink_registers<kScores>();
    run_scores<J>(shared, p, turns, warp & 3);
  } else {
    shrink_registers<512 - 2 * kState - kScores>();
    if (warp < 14) {
      run_gates<J>(shared, p, turns, warp & 1);
    } else {
      run_copies<J>(shared, p, turns, ~warp & 1);
    }
  }
}

}  // namespace sennit::delta_rule::hopper::gdn
