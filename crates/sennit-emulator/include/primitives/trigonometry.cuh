// Host twin of kernels/primitives/trigonometry.cuh.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

SENNIT_DEVICE void sin_cos_pi(float x, float& sine, float& cosine) {
  const double angle = 3.141592653589793 * x;
  sine = static_cast<float>(__builtin_sin(angle));
  cosine = static_cast<float>(__builtin_cos(angle));
}

SENNIT_DEVICE void exact_sin_cos(float x, float& sine, float& cosine) {
  sine = static_cast<float>(__builtin_sin(x)), cosine = static_cast<float>(__builtin_cos(x));
}

SENNIT_DEVICE float exact_exp(float x) { return static_cast<float>(__builtin_exp(x)); }

}  // namespace sennit
