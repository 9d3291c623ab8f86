// Atomic operations on global memory. They order no other access.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

// Returns what the counter held before.
SENNIT_DEVICE int atomic_add(int* counter, int amount) { return atomicAdd(counter, amount); }

// Does not wait for the sum. Subnormal numbers count as 0.
SENNIT_DEVICE void atomic_add(float* sum, float amount) { atomicAdd(sum, amount); }

}  // namespace sennit
