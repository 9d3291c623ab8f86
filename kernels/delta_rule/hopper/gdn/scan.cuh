// What the gated delta rule's scans share. A block walks one head of one segment, 64 tokens at a time. Two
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

SENNIT_DEVICE bool starts(const Walk& walk, Job job) { return backwards(job) ? walk.last() : walk.first(); }
SENNIT_DEVICE bool ends(const Walk& walk, Job job) { return backwards(job) ? walk.first() : walk.last(); }

SENNIT_DEVICE StateView<const float> start_state(const GdnScanParams& p, const Walk& walk, Job job) {
  if (starts(walk, job)) return transposed(caller_state(p.first_state, walk.state(p.inputs), p.values_first));
  if (p.first_pass) return {};
  return transposed(own_state<const float>(p.boundaries, walk.boundary(p.inputs, backwards(job) ? 1 : -1)));
}

SENNIT_DEVICE StateView<float> end_state(const GdnScanParams& p, const Walk& walk, Job job) {
  if (p.first_pass) return transposed(own_state(p.boundaries, walk.boundary(p.inputs, 0)));
  return transposed(caller_state(ends(walk, job) ? p.last_state : nullptr, walk.state(p.inputs), p.values_first));
}

SENNIT_DEVICE Walk walk_of(const GdnScanParams& p, uint32_t block) {
  return {p.segments[block / p.inputs.value_heads], int(block % p.inputs.value_heads)};
}

// What a block does in this pass.
SENNIT_DEVICE bool idles(const GdnScanParams& p, const Walk& walk, Job job) {
  const int pieces = walk.segment.pieces;
  return pieces == 0 || (p.first_pass ? ends(walk, job) : pieces > 1 && starts(walk, job));
}
SENNIT_DEVICE bool summarizes(const GdnScanParams& p, const Walk& walk, Job job) {
  return shuffle(int(p.first_pass && !starts(walk, job)), 0);
}

template <Job J>
SENNIT_DEVICE Shared<J>& begin_scan(const Walk& walk) {
  Shared<J>& shared = fixed_shared_memory<Shared<J>>();
  if (threadIdx.x == 0) {
    shared.walk = walk;
    for (auto& barriers : shared.barriers) barriers.init();
    fence_async_proxy();
  }
  sync_block();
  return shared;
}

// Gives each warpgroup its role. `run_state` takes the number of turns and the warp.
template <Job J, class RunState>
SENNIT_DEVICE void run_scan(Shared<J>& shared, const GdnScanParams& p, RunState run_state) {
  constexpr int kState = J == kSummary ? 208 : 184, kScores = J == kSummary ? 64 : 96;
  const int warp = warp_index();
  const uint32_t turns = shuffle(shared.walk.chunks(), 0);
  if (warp < 8) {
    grow_registers<kState>();
    run_state(turns, warp & 7);
  } else if (warp < 12) {
    shrink_registers<kScores>();
    run_scores(shared, p, turns, warp & 3);
  } else {
    shrink_registers<512 - 2 * kState - kScores>();
    if (warp < 14) {
      run_gates(shared, p, turns, warp & 1);
    } else {
      run_copies(shared, p, turns, ~warp & 1);
    }
  }
}

}  // namespace sennit::delta_rule::hopper::gdn
