// Mamba-2's scan in one pass. A block walks 64 channels of one head, a chunk at a time, with S as [P, N]:
//   M = (C B^T) * L * d      Y = e * (C S^T) + M X + D X      S <- g S + (w d X)^T B
// where L is the decay between two tokens, e that from the chunk's start, w that to its end, and g that across it.
// Run backwards on dY, with B and C exchanged, the same kernel carries dS and gives dX.
// One warpgroup holds S and does nothing else, since only that is serial. Two take turns to find Y, and one copies.
#include "ssd/hopper/scan_copies.cuh"
#include "ssd/hopper/scan_outputs.cuh"
#include "ssd/hopper/scan_state.cuh"

namespace sennit::ssd::hopper {

template <int Slices>
SENNIT_DEVICE void scan(const SsdScanParams& p) {
  static_assert(sizeof(ScanShared<Slices>) <= kLargeSharedBytes);
  ScanShared<Slices>& shared = fixed_shared_memory<ScanShared<Slices>>();
  if (threadIdx.x < shared.kStages) {
    mbarrier_init(shared.loaded[threadIdx.x], 1);
    mbarrier_init(shared.ready[threadIdx.x], 1);
    mbarrier_init(shared.done[threadIdx.x], 8);
    if (threadIdx.x < 2) mbarrier_init(shared.offered[threadIdx.x], 4), mbarrier_init(shared.taken[threadIdx.x], 4);
    fence_async_proxy();
  }
  sync_block();

  const int warp = warp_index();
  if (warp < 4) {
    grow_registers<Slices == 4 ? 184 : 152>();
    run_state(shared, p, warp);
  } else if (warp < 12) {
    if (Slices < 4) grow_registers<144>();
    p.reverse ? run_outputs<true>(shared, warp / 4 - 1, warp % 4) : run_outputs<false>(shared, warp / 4 - 1, warp % 4);
  } else {
    shrink_registers<72>();
    if (warp - 12 < shared.kStages) run_copies(shared, p, warp - 12);
  }
}

SENNIT_KERNEL(kScanThreads, 1) ssd_hopper_scan_64(SENNIT_PARAMS(SsdScanParams) p) { scan<1>(p); }
SENNIT_KERNEL(kScanThreads, 1) ssd_hopper_scan_128(SENNIT_PARAMS(SsdScanParams) p) { scan<2>(p); }
SENNIT_KERNEL(kScanThreads, 1) ssd_hopper_scan_256(SENNIT_PARAMS(SsdScanParams) p) { scan<4>(p); }

}  // namespace sennit::ssd::hopper
