// A token's step d, by which it scales its input, and whose product with A is its log decay.
#pragma once

#include "ssd/params.cuh"
#include "tiles/activations.cuh"

namespace sennit::ssd {

// d = clamp(softplus(v), low, high) for v = dt + dt_bias. The slope is 0 strictly outside the limits. NaN is passed on.
SENNIT_DEVICE Activation activate_step(float v, const StepRule& rule) {
  const Activation soft = softplus(v), free = {rule.softplus ? soft.value : v, rule.softplus ? soft.slope : 1.0f};
  const bool low = free.value<rule.low, high = free.value> rule.high;
  return {high ? rule.high : low ? rule.low : free.value, low || high ? 0.0f : free.slope};
}

}  // namespace sennit::ssd
