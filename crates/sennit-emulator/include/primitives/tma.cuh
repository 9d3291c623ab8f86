// Host twin of kernels/primitives/tma.cuh.
#pragma once

#include "primitives/mbarrier.cuh"

namespace emulator {

void store_wait(int pending);

}  // namespace emulator

namespace sennit {

void tma_load(uint32_t shared, const TensorMap& map, int x, int y, int z, int w, Mbarrier& barrier);
void tma_store(const TensorMap& map, int x, int y, int z, int w, uint32_t shared);
void tma_add(const TensorMap& map, int x, int y, int z, int w, uint32_t shared);
void tma_prefetch(const TensorMap& map, int x, int y, int z, int w);

void bulk_load(uint32_t shared, const void* global, int bytes, Mbarrier& barrier);
void bulk_store(void* global, uint32_t shared, int bytes);
void bulk_add(float* global, uint32_t shared, int bytes);
void bulk_prefetch(const void* global, int bytes);

void store_commit();

template <int Pending>
SENNIT_DEVICE void store_wait() {
  emulator::store_wait(Pending);
}

void store_finish();

SENNIT_DEVICE void fence_async_global() {}
void fence_async_proxy();

}  // namespace sennit
