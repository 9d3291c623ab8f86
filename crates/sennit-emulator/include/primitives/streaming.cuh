// Host twin of kernels/primitives/streaming.cuh. There is no cache, and a thread's copies land at its arrival.
#pragma once

#include "primitives/async_copy.cuh"
#include "primitives/tma.cuh"

namespace sennit {

SENNIT_DEVICE void tma_load(uint32_t shared, const TensorMap& map, int x, int y, int z, int w, Mbarrier& barrier,
                            uint64_t) {
  tma_load(shared, map, x, y, z, w, barrier);
}
SENNIT_DEVICE void tma_store(const TensorMap& map, int x, int y, int z, int w, uint32_t shared, uint64_t) {
  tma_store(map, x, y, z, w, shared);
}

SENNIT_DEVICE void mbarrier_arrive_after_copies(Mbarrier& barrier) {
  copy_commit();
  copy_wait<0>();
  fence_async_proxy();
  mbarrier_arrive(barrier);
}

}  // namespace sennit
