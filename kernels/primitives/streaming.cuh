// Copies of data that is read once, and so should be the first to leave the L2 cache (sm_80).
#pragma once

#include "primitives/async_copy.cuh"
#include "primitives/tma.cuh"

namespace sennit {

SENNIT_DEVICE uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Like copy_async.
SENNIT_DEVICE void copy_async_once(uint32_t shared, const void* global, bool present) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.b32 absent, %2, 0; "
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, absent, %3; }"
      :
      : "r"(shared), "l"(global), "r"(int{present}), "l"(evict_first())
      : "memory");
}

// Like tma_load, for three dimensions (sm_90).
SENNIT_DEVICE void tma_load_once(uint32_t shared, const TensorMap& map, int x, int y, int z, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4, 0}], [%5], %6;" ::"r"(shared),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(shared_address(&barrier)), "l"(evict_first())
      : "memory");
}

}  // namespace sennit
