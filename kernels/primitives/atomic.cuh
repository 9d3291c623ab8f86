// Atomic operations on global memory.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

// Returns what the counter held before. It orders no other access.
SENNIT_DEVICE int atomic_add(int* counter, int amount) { return atomicAdd(counter, amount); }

// Does not wait for the sum. Subnormal numbers count as 0.
SENNIT_DEVICE void atomic_add(float* sum, float amount) { atomicAdd(sum, amount); }

// Whoever has waited for the value sees what this thread wrote before, and what it had seen through a barrier.
SENNIT_DEVICE void raise_flag(int* flag, int value) {
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

// The same for a flag that many raise, each by one. Whoever has waited for a count sees what all of those wrote.
SENNIT_DEVICE void count_on_flag(int* flag) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(flag) : "memory");
}

// Waits until the flag is at least `value`. The block that raises it must be known to have started.
SENNIT_DEVICE void wait_for_flag(const int* flag, int value) {
  int seen;
  do {
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
  } while (seen < value);
}

}  // namespace sennit
