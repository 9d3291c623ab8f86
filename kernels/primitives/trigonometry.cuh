// Sine, cosine and the exponential to full precision.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

// Of the angle pi x.
SENNIT_DEVICE void sin_cos_pi(float x, float& sine, float& cosine) { sincospif(x, &sine, &cosine); }

// Found in fp64 and then rounded, like the next, so that every library and device gives the same bits.
SENNIT_DEVICE void exact_sin_cos(float x, float& sine, float& cosine) {
  double wide_sine, wide_cosine;
  sincos(static_cast<double>(x), &wide_sine, &wide_cosine);
  sine = static_cast<float>(wide_sine), cosine = static_cast<float>(wide_cosine);
}

SENNIT_DEVICE float exact_exp(float x) { return static_cast<float>(exp(static_cast<double>(x))); }

}  // namespace sennit
