// What the backward of a cut sequence needs first: the scan of Z alone, over every piece but the first. A middle piece
// starts from zero, and leaves its summary J. The last starts from the true gradient, and also saves it for each slice.
#include "delta_rule/hopper/gdn/scan.cuh"

namespace sennit::delta_rule::hopper::gdn {

SENNIT_DEVICE void summarize(Shared<kBackwardSummary>& shared, const GdnScanParams& p, uint32_t turns, int warp) {
  const Walk& walk = shared.walk;
  Block Z[8];
  load_state(Z, transposed(caller_state(walk.last() ? p.first_state : nullptr, walk.state(p.inputs), p.values_first)),
             warp);
  SliceEnds ends(p.segments + walk.segment.cut);
#pragma unroll 1
  for (uint32_t count = 0; count < turns; ++count) {
    const Turn<kBackwardSummary> turn{shared, count};
    ends.at(turn.chunk(), [&](int slice) {
      store_state(transposed(own_state(p.slice_states, walk.boundary(p.inputs, slice - walk.segment.piece))), warp, Z);
    });
    Fragment rounded[8], recalled[4];
    pack_all(rounded, Z);
    turn.wait(&Barriers::values), turn.wait(&Barriers::scored);
    start_step_backward(Z, recalled, rounded, turn, warp, [](const Blocks&) {});
    end_products(Z);
    warp_arrive(turn.barriers().done);
  }
  store_state(transposed(own_state(p.boundaries, walk.boundary(p.inputs, 0))), warp, Z);
}

SENNIT_KERNEL(kScanThreads, 1) gdn_hopper_backward_summary(SENNIT_PARAMS(GdnScanParams) p) {
  release_next_grid();
  for (int i = blockIdx.x * kScanThreads + threadIdx.x; i < p.tally_count; i += gridDim.x * kScanThreads)
    p.tallies[i] = 0;
  const Walk walk = walk_of(p, blockIdx.x);
  if (walk.first() || hands_over(p.marks, p.inputs, walk.segment.sequence, walk.head)) return;
  auto& shared = begin_scan<kBackwardSummary>(p, walk);
  run_scan(shared, p, [&](uint32_t turns, int warp) { summarize(shared, p, turns, warp); });
}

}  // namespace sennit::delta_rule::hopper::gdn
