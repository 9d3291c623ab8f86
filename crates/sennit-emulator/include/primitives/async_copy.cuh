// Host twin of kernels/primitives/async_copy.cuh.
#pragma once

#include "primitives/base.cuh"

namespace emulator {

void copy_wait(int pending);

}  // namespace emulator

namespace sennit {

void copy_async(uint32_t shared, const void* global, bool present = true);
void copy_commit();

template <int Pending>
SENNIT_DEVICE void copy_wait() {
  emulator::copy_wait(Pending);
}

}  // namespace sennit
