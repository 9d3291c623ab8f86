// Host twin of kernels/primitives/vote.cuh.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

bool any_in_block(bool vote);

}  // namespace sennit
