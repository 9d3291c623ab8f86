// The gated delta rule's scan backwards: dV, and for the gradient kernel each chunk's Z and factors.
#include "delta_rule/hopper/gdn/scan.cuh"

namespace sennit::delta_rule::hopper::gdn {

SENNIT_DEVICE void scan_backward(ScanShared& shared, const GdnScanParams& p, uint32_t turns, int warp) {
  const Walk& walk = shared.walk;
  const bool stores = shuffle(int(shared.stores), 0);
  Block Z[8];
  load_state(Z, start_state(p, walk, kBackward), warp);
#pragma unroll 1
  for (uint32_t count = 0; count < turns; ++count) {
    const Turn turn{shared, count};
    Fragment rounded[8];
    pack_all(rounded, Z);
    if (stores) {
      StateImage& image = static_cast<StateImage*>(p.saved)[walk.record(p.inputs, turn.chunk(kBackward))];
      save_rows(image[warp / 4], shared, rounded, warp);
    }
    wait_for_chunk(turn);
    // ptxas would wait for any product in flight before this.
    scale_state(Z, turn.factors().decay, turn.factors().decay);
    step_backward(Z, rounded, turn, warp);
    warp_publish(turn.barriers().done);
  }
  store_state(end_state(p, walk, kBackward), warp, Z);
  store_wait<0>();
}

SENNIT_KERNEL(kScanThreads, 1) gdn_hopper_backward(SENNIT_PARAMS(GdnScanParams) p) {
  ScanShared& shared = fixed_shared_memory<ScanShared>();
  if (!begin_scan(shared, p, kBackward)) return;
  run_scan<kBackward>(shared, p, [&](uint32_t turns, int warp) { scan_backward(shared, p, turns, warp); });
}

}  // namespace sennit::delta_rule::hopper::gdn
