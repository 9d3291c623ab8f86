// Host twin of kernels/primitives/streaming.cuh. There is no cache to advise.
#pragma once

#include "primitives/async_copy.cuh"
#include "primitives/tma.cuh"

namespace sennit {

SENNIT_DEVICE void copy_async_once(uint32_t shared, const void* global, bool present) {
  copy_async(shared, global, present);
}

SENNIT_DEVICE void tma_load_once(uint32_t shared, const TensorMap& map, int x, int y, int z, Mbarrier& barrier) {
  tma_load(shared, map, x, y, z, 0, barrier);
}

}  // namespace sennit
