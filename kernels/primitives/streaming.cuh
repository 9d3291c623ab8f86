// Copies for a pipeline that streams more than the L2 cache holds (sm_90).
#pragma once

#include "primitives/async_copy.cuh"
#include "primitives/tma.cuh"

namespace sennit {

// tma_load() and tma_store(), with a policy for the L2 cache.
SENNIT_DEVICE void tma_load(uint32_t shared, const TensorMap& map, int x, int y, int z, int w, Mbarrier& barrier,
                            uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
      "[%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(shared_address(&barrier)), "l"(policy)
      : "memory");
}
SENNIT_DEVICE void tma_store(const TensorMap& map, int x, int y, int z, int w, uint32_t shared, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3, %4}], [%5], %6;" ::"l"(
          &map),
      "r"(x), "r"(y), "r"(z), "r"(w), "r"(shared), "l"(policy)
      : "memory");
}

// Arrives once this thread's earlier copy_async() have landed. It does not wait.
SENNIT_DEVICE void mbarrier_arrive_after_copies(Mbarrier& barrier) {
  if constexpr (kArrivalWeight > 1) mbarrier_arrive<kArrivalWeight - 1>(barrier);
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

}  // namespace sennit
