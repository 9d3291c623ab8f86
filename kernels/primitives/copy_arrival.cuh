// A thread's asynchronous copies that end on an mbarrier (sm_90).
#pragma once

#include "primitives/async_copy.cuh"
#include "primitives/mbarrier.cuh"

namespace sennit {

// Arrives once this thread's earlier copy_async() have landed. It does not wait.
SENNIT_DEVICE void mbarrier_arrive_after_copies(Mbarrier& barrier) {
  if constexpr (kArrivalWeight > 1) mbarrier_arrive<kArrivalWeight - 1>(barrier);
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

}  // namespace sennit
