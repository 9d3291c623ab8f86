// A minimum that keeps NaN, which fminf would drop.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

SENNIT_DEVICE float at_most(float x, float bound) {
  float y;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(x), "f"(bound));
  return y;
}

}  // namespace sennit
