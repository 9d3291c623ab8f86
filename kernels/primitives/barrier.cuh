// Barriers among the threads of a block. Named barriers are 1 to 15; `threads` is a multiple of 32.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

SENNIT_DEVICE void sync_block() { __syncthreads(); }

SENNIT_DEVICE void sync_named(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Counts towards a named barrier without waiting for it.
SENNIT_DEVICE void arrive_named(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// A named barrier that tells every thread whether any of them voted true.
SENNIT_DEVICE bool sync_named_any(int barrier, int threads, bool vote) {
  uint32_t any;
  asm volatile(
      "{ .reg .pred vote, any; setp.ne.u32 vote, %3, 0; bar.red.or.pred any, %1, %2, vote; selp.u32 %0, 1, 0, any; }"
      : "=r"(any)
      : "r"(barrier), "r"(threads), "r"(uint32_t(vote))
      : "memory");
  return any;
}

}  // namespace sennit
