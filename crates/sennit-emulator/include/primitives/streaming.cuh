// Host twin of kernels/primitives/streaming.cuh. There is no cache to advise.
#pragma once

#include "primitives/async_copy.cuh"

namespace sennit {

SENNIT_DEVICE void copy_async_once(uint32_t shared, const void* global, bool present) {
  copy_async(shared, global, present);
}

}  // namespace sennit
