// Host twin of kernels/primitives/trigonometry.cuh.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

SENNIT_DEVICE void sin_cos_pi(float x, float& sine, float& cosine) {
  const double angle = 3.141592653589793 * x;
  sine = static_cast<float>(__builtin_sin(angle));
  cosine = static_cast<float>(__builtin_cos(angle));
}

}  // namespace sennit
