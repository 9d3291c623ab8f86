// Buffers that a loading warp fills while others read.
#pragma once

#include "primitives/barrier.cuh"
#include "primitives/mbarrier.cuh"

namespace sennit::attention::hopper {

// The barriers of `Stages` buffers. Use n takes buffer n % Stages.
template <int Stages>
struct Ring {
  Mbarrier full[Stages], empty[Stages];

  SENNIT_DEVICE void init(int reading_warps) {
#pragma unroll
    for (int i = 0; i < Stages; ++i) {
      mbarrier_init(full[i], 1);
      mbarrier_init(empty[i], reading_warps);
    }
  }
  // Returns the barrier that the new contents end on.
  SENNIT_DEVICE Mbarrier& wait_empty(uint32_t n) {
    mbarrier_wait(empty[n % Stages], ~(n / Stages) & 1);
    return full[n % Stages];
  }
  SENNIT_DEVICE void wait_full(uint32_t n) { mbarrier_wait(full[n % Stages], n / Stages & 1); }
  // ptxas moves a wait for products ahead of the arithmetic that was to hide it, but not across a loop. This is a
  // loop that ends at once, while use n is not yet released.
  SENNIT_DEVICE void hold_order(uint32_t n) { wait_full(n); }
  SENNIT_DEVICE void release(uint32_t n) { mbarrier_arrive_for_warp(empty[n % Stages], elect_lane()); }
};

template <class Stage, int Stages>
struct Buffers {
  Stage stages[Stages];

  SENNIT_DEVICE Stage& operator[](uint32_t n) { return stages[n % Stages]; }
};

}  // namespace sennit::attention::hopper
