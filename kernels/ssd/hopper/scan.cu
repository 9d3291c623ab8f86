// Mamba-2's scan in one pass. A block walks 64 channels of one head, a chunk at a time, with S as [P, N]:
//   M = (C B^T) * L * d      Y = e * (C S^T) + M X + D X      S <- g S + (w d X)^T B
// where L is the decay between two tokens, e that from the chunk's start, w that to its end, and g that across it.
// Run backwards on dY, with B and C exchanged, the same kernel carries dS and gives dX.
// One warpgroup holds S, one finds M, and one copies. A summary is a scan that finds only the state.
#include "ssd/hopper/scan_copies.cuh"
#include "ssd/hopper/scan_scores.cuh"
#include "ssd/hopper/scan_state.cuh"

namespace sennit::ssd::hopper {

template <bool Summary, int Slices>
SENNIT_DEVICE void scan(const SsdScanParams& p) {
  static_assert(sizeof(ScanShared<Slices>) <= kLargeSharedBytes);
  ScanShared<Slices>& shared = fixed_shared_memory<ScanShared<Slices>>();
  if (threadIdx.x < shared.kStages) {
    mbarrier_init(shared.loaded[threadIdx.x], 1);
    mbarrier_init(shared.ready[threadIdx.x], 1);
    mbarrier_init(shared.scored[threadIdx.x], 4);
    mbarrier_init(shared.done[threadIdx.x], 4);
    fence_async_proxy();
  }
  sync_block();

  const int warp = warp_index();
  if (warp < 4) {
    grow_registers<248>();
    run_state<Summary>(shared, p, Walk(p, Summary), warp);
  } else if (warp < 8) {
    shrink_registers<128>();
    if (!Summary) run_scores(shared, p, Walk(p, Summary), warp - 4);
  } else {
    shrink_registers<128>();
    run_copies<Summary>(shared, p, Walk(p, Summary), warp - 8);
  }
}

SENNIT_KERNEL(kScanThreads, 1) ssd_hopper_scan_64(SENNIT_PARAMS(SsdScanParams) p) { scan<false, 1>(p); }
SENNIT_KERNEL(kScanThreads, 1) ssd_hopper_scan_128(SENNIT_PARAMS(SsdScanParams) p) { scan<false, 2>(p); }
SENNIT_KERNEL(kScanThreads, 1) ssd_hopper_scan_256(SENNIT_PARAMS(SsdScanParams) p) { scan<false, 4>(p); }
SENNIT_KERNEL(kScanThreads, 1) ssd_hopper_summary_64(SENNIT_PARAMS(SsdScanParams) p) { scan<true, 1>(p); }
SENNIT_KERNEL(kScanThreads, 1) ssd_hopper_summary_128(SENNIT_PARAMS(SsdScanParams) p) { scan<true, 2>(p); }
SENNIT_KERNEL(kScanThreads, 1) ssd_hopper_summary_256(SENNIT_PARAMS(SsdScanParams) p) { scan<true, 4>(p); }

}  // namespace sennit::ssd::hopper
