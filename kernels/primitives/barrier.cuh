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

}  // namespace sennit
