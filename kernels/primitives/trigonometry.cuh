// Sine and cosine to full precision.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

// Of the angle pi x.
SENNIT_DEVICE void sin_cos_pi(float x, float& sine, float& cosine) { sincospif(x, &sine, &cosine); }

}  // namespace sennit
