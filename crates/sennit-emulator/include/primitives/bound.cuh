// Host twin of kernels/primitives/bound.cuh.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

SENNIT_DEVICE float at_most(float x, float bound) { return x != x || x < bound ? x : bound; }

}  // namespace sennit
