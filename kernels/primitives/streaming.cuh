// Copies of data that is read once, and so should be the first to leave the L2 cache (sm_80).
#pragma once

#include "primitives/async_copy.cuh"

namespace sennit {

// Like copy_async.
SENNIT_DEVICE void copy_async_once(uint32_t shared, const void* global, bool present) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(
      "{ .reg .pred absent; setp.eq.b32 absent, %2, 0; "
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, absent, %3; }"
      :
      : "r"(shared), "l"(global), "r"(int{present}), "l"(policy)
      : "memory");
}

}  // namespace sennit
