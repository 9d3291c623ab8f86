// Host twin of kernels/primitives/mbarrier.cuh.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

struct alignas(8) Mbarrier {
  uint64_t state;
};

void mbarrier_init(Mbarrier& barrier, int arrivals);
void mbarrier_arrive(Mbarrier& barrier);
inline void mbarrier_arrive_for_warp(Mbarrier& barrier, bool leader) {
  if (leader) mbarrier_arrive(barrier);
}
void mbarrier_arrive_expecting(Mbarrier& barrier, int bytes);
template <bool ForWarp>
void mbarrier_arrive_expecting(Mbarrier& barrier, int bytes) {
  mbarrier_arrive_expecting(barrier, bytes);
}
inline void mbarrier_follow(Mbarrier&) {}
void mbarrier_wait(Mbarrier& barrier, int parity);

}  // namespace sennit
