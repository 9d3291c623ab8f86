// Barriers in shared memory that count arrivals and copied bytes (sm_90). A phase ends when both counts are met.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

struct alignas(8) Mbarrier {
  uint64_t state;
};

// One lane usually arrives for its warp, and racecheck then takes the other lanes for unordered. In a build with this
// macro every lane arrives, and a thread that arrives alone counts as 32.
#ifdef SENNIT_EVERY_LANE_ARRIVES
constexpr int kArrivalWeight = 32;
#else
constexpr int kArrivalWeight = 1;
#endif

// Follow with fence_async_proxy() and a block barrier before the first use.
SENNIT_DEVICE void mbarrier_init(Mbarrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals * kArrivalWeight)
               : "memory");
}

template <int Weight = kArrivalWeight>
SENNIT_DEVICE void mbarrier_arrive(Mbarrier& barrier) {
  if constexpr (Weight == 1) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
  } else {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "n"(Weight)
                 : "memory");
  }
}

// One arrival for a warp whose lanes have just synchronised. All of them call, and `leader` is true in one.
SENNIT_DEVICE void mbarrier_arrive_for_warp(Mbarrier& barrier, bool leader) {
  if (leader || kArrivalWeight > 1) mbarrier_arrive<1>(barrier);
}

// Arrives, and makes the phase wait for `bytes` more from the copy engine. With `ForWarp` the warp has just
// synchronised, and its other lanes call mbarrier_follow().
template <bool ForWarp = false>
SENNIT_DEVICE void mbarrier_arrive_expecting(Mbarrier& barrier, int bytes) {
  if constexpr (!ForWarp && kArrivalWeight > 1) mbarrier_arrive<kArrivalWeight - 1>(barrier);
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
               : "memory");
}

SENNIT_DEVICE void mbarrier_follow(Mbarrier& barrier) { mbarrier_arrive_for_warp(barrier, false); }

// Waits until the phase of this parity (0 or 1) has ended. On a new barrier, parity 1 passes at once.
SENNIT_DEVICE void mbarrier_wait(Mbarrier& barrier, int parity) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }" ::"r"(
          shared_address(&barrier)),
      "r"(parity)
      : "memory");
}

}  // namespace sennit
