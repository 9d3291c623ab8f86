// The copy engine (sm_90). One thread issues a copy. `shared` is an address from shared_address().
#pragma once

#include "primitives/mbarrier.cuh"

namespace sennit {

// Loads the box at (x, y, z, w) of a four-dimensional map, x innermost. What lies outside the tensor arrives as zeros.
SENNIT_DEVICE void tma_load(uint32_t shared, const TensorMap& map, int x, int y, int z, int w, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], "
      "[%6];" ::"r"(shared),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(shared_address(&barrier))
      : "memory");
}

// Stores a box. What lies outside the tensor is dropped.
SENNIT_DEVICE void tma_store(const TensorMap& map, int x, int y, int z, int w, uint32_t shared) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(&map),
               "r"(x), "r"(y), "r"(z), "r"(w), "r"(shared)
               : "memory");
}

// A store that adds to the bf16 tensor, with one rounding.
SENNIT_DEVICE void tma_add(const TensorMap& map, int x, int y, int z, int w, uint32_t shared) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(&map),
      "r"(x), "r"(y), "r"(z), "r"(w), "r"(shared)
      : "memory");
}

// Asks for a box to be brought into the L2 cache.
SENNIT_DEVICE void tma_prefetch(const TensorMap& map, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(x), "r"(y), "r"(z),
               "r"(w));
}

// Plain runs of bytes. Both addresses and the size are multiples of 16.
SENNIT_DEVICE void bulk_load(uint32_t shared, const void* global, int bytes, Mbarrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(shared),
               "l"(global), "r"(bytes), "r"(shared_address(&barrier))
               : "memory");
}
SENNIT_DEVICE void bulk_store(void* global, uint32_t shared, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(global), "r"(shared), "r"(bytes)
               : "memory");
}
// A store that adds to the floats in global memory, each atomically.
SENNIT_DEVICE void bulk_add(float* global, uint32_t shared, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(global), "r"(shared),
               "r"(bytes)
               : "memory");
}
SENNIT_DEVICE void bulk_prefetch(const void* global, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
}

// Closes a group of this thread's stores.
SENNIT_DEVICE void store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the latest `Pending` groups have read their shared memory. A block must do so before it ends.
template <int Pending>
SENNIT_DEVICE void store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// Waits until all groups have also written global memory.
SENNIT_DEVICE void store_finish() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Orders this thread's accesses to global memory, such as a flag, with those of the copy engine.
SENNIT_DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Orders this thread's ordinary accesses to shared memory before those of the copy engine and of wgmma.
SENNIT_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace sennit
