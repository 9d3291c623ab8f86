// Host twin of kernels/primitives/copy_arrival.cuh. A thread's copies land at its arrival.
#pragma once

#include "primitives/async_copy.cuh"
#include "primitives/mbarrier.cuh"

namespace sennit {

SENNIT_DEVICE void mbarrier_arrive_after_copies(Mbarrier& barrier) {
  copy_commit();
  copy_wait<0>();
  mbarrier_arrive(barrier);
}

}  // namespace sennit
