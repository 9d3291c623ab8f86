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

// Waits for the whole warp, and is true in one lane, always the same (sm_90). Unlike a test of the lane's number, this
// tells the compiler that a copy in the branch is issued once.
SENNIT_DEVICE bool elect_lane() {
  uint32_t elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }" : "=r"(elected)::"memory");
  return elected;
}

}  // namespace sennit
