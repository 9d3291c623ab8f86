// Host twin of kernels/primitives/atomic.cuh. Threads take turns only where they wait, so a plain addition is atomic.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

void store_unseen(int* place, int value);

// The search for races takes it for a read, since atomic operations do not race with each other.
SENNIT_DEVICE int atomic_add(int* counter, int amount) {
  const int before = *counter;
  store_unseen(counter, before + amount);
  return before;
}

SENNIT_DEVICE void atomic_add(float* sum, float amount) { *sum += amount; }

SENNIT_DEVICE void raise_flag(int* flag, int value) { *flag = value; }
SENNIT_DEVICE void count_on_flag(int* flag) { ++*flag; }
void wait_for_flag(const int* flag, int value);

}  // namespace sennit
