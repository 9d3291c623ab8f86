// What the gated delta rule's scans share. A block walks one head of one segment, 64 tokens at a time. Two
// warpgroups each keep 64 rows of the fp32 [V, K] state, or of its gradient, in their accumulators. Two more find T and
// P.
#pragma once

#include "delta_rule/hopper/gdn/scan_squares.cuh"
#include "delta_rule/hopper/gdn/scan_steps.cuh"
#include "delta_rule/hopper/summary.cuh"

namespace sennit::delta_rule::hopper::gdn {

// A StateView takes the accumulators' rows for keys. Here they are values, so each layout passes for the other.
template <class T>
SENNIT_DEVICE StateView<T> transposed(StateView<T> view) {
  return {view.data, !view.values_first};
}

SENNIT_DEVICE Walk walk_of(const GdnScanParams& p, uint32_t block) {
  return {p.segments[block / p.inputs.value_heads], int(block % p.inputs.value_heads)};
}

// Whether a forward may look at the head's mark. A launch without a table runs before the marks are started, so its
// first warp reads some tokens itself, and waits only if they call for a mark.
SENNIT_DEVICE bool knows_mark(const GdnScanParams& p, const Walk& walk) {
  if (!p.marks.heads || p.beta_active || walk.segment.length == 0) return false;
  if (p.segments) return true;
  if (!starts_large(walk, p.marks, p.inputs)) return false;
  wait_for_previous_grid();
  mark(p.marks, p.inputs, walk.segment.sequence, walk.head);
  return true;
}

template <Job J>
SENNIT_DEVICE Shared<J>& begin_scan(const GdnScanParams& p, const Walk& walk) {
  Shared<J>& shared = fixed_shared_memory<Shared<J>>();
  const bool may_skip = J == kForward && warp_index() == 0 && knows_mark(p, walk);
  if (threadIdx.x == 0) {
    const Walk own = may_skip ? walk.unless_marked(p.marks, p.inputs) : walk;
    shared.walk = own, shared.key_head = walk.head / p.inputs.group, shared.turns = own.chunks();
    for (auto& barriers : shared.barriers) barriers.init();
    fence_async_proxy();
  }
  sync_block();
  return shared;
}

// Gives each warpgroup its role. `run_state` takes the number of turns and the warp.
template <Job J, class RunState>
SENNIT_DEVICE void run_scan(Shared<J>& shared, const GdnScanParams& p, RunState run_state) {
  constexpr int kState = J == kSummary ? 208 : J == kForward ? 192 : 184, kScores = J == kSummary ? 64 : 96;
  const int warp = warp_index();
  const uint32_t turns = shuffle(shared.turns, 0);
  if (warp < 8) {
    grow_registers<kState>();
    run_state(turns, warp & 7);
  } else if (warp < 12) {
    shrink_registers<kScores>();
    run_scores(shared, p, turns, warp & 3);
  } else {
    shrink_registers<512 - 2 * kState - kScores>();
    if (warp < 15) {
      run_inverse(shared, turns, warp & 3);
    } else {
      run_inputs(shared, p, turns);
    }
  }
}

}  // namespace sennit::delta_rule::hopper::gdn
