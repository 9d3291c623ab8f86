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

// Nothing survives a fall of this many bits in fp32. A longer one would only cost the later running sums their digits.
constexpr float kSteepestFall = -127.0f;

// No path crosses such a token. The gradient of its decay is only rounding, which its large step would magnify.
SENNIT_DEVICE bool forgets_all(float step, float a) { return step * (a * kLog2E) < kSteepestFall; }

// A token's log decay, in bits. NaN is passed on.
SENNIT_DEVICE float log2_decay(float step, float a) {
  return forgets_all(step, a) ? kSteepestFall : step * (a * kLog2E);
}

}  // namespace sennit::ssd
