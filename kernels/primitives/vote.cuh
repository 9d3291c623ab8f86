// A vote among the threads of a block.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

// A sync_block() that tells every thread whether any of them voted true.
SENNIT_DEVICE bool any_in_block(bool vote) { return __syncthreads_or(vote); }

}  // namespace sennit
