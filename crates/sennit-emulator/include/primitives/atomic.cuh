// Host twin of kernels/primitives/atomic.cuh. Threads take turns only where they wait, so a plain addition is atomic.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

SENNIT_DEVICE int atomic_add(int* counter, int amount) { return (*counter += amount) - amount; }

SENNIT_DEVICE void atomic_add(float* sum, float amount) { *sum += amount; }

SENNIT_DEVICE void raise_flag(int* flag, int value) { *flag = value; }
SENNIT_DEVICE void count_on_flag(int* flag) { ++*flag; }
void wait_for_flag(const int* flag, int value);

}  // namespace sennit
