// The portable decode in bf16 and its merge, each of which may start while the kernel before it ends.
#include "attention/cache/merge.cuh"
#include "attention/portable/forward.cuh"
#include "primitives/grid.cuh"

namespace sennit::attention::portable {

using cache::CacheMergeParams, cache::kMergeThreads;

template <int Size>
SENNIT_DEVICE void decode_overlapped(const AttendParams& p) {
  wait_for_previous_grid();
  release_next_grid();
  decode<kBFloat16, Size>(p);
}

SENNIT_KERNEL(32, 8) attend_overlapped_64(SENNIT_PARAMS(AttendParams) p) { decode_overlapped<64>(p); }
SENNIT_KERNEL(32, 8) attend_overlapped_128(SENNIT_PARAMS(AttendParams) p) { decode_overlapped<128>(p); }
SENNIT_KERNEL(32, 8) attend_overlapped_256(SENNIT_PARAMS(AttendParams) p) { decode_overlapped<256>(p); }

SENNIT_KERNEL(kMergeThreads, 1) cache_merge_overlapped(SENNIT_PARAMS(CacheMergeParams) p) {
  cache::merge(p, [] { wait_for_previous_grid(), release_next_grid(); });
}

}  // namespace sennit::attention::portable
