// Host twin of kernels/primitives/grid.cuh. Kernels run one after another, so there is nothing to wait for.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

SENNIT_DEVICE void release_next_grid() {}
SENNIT_DEVICE void wait_for_previous_grid() {}
SENNIT_DEVICE void prefetch_line(const void* global) { *static_cast<const volatile uint8_t*>(global); }

}  // namespace sennit
