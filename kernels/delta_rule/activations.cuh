// The activations that the delta-rule kernels fuse. They keep the promises of tiles/activations.cuh.
#pragma once

#include "tiles/activations.cuh"

namespace sennit::delta_rule {

constexpr float kLogDecayFloor = -30.0f;
constexpr float kNormEpsilon = 1e-6f;

// What the fused L2 norm multiplies by, given the sum of squares.
SENNIT_DEVICE float inverse_norm(float squares) { return fast_rsqrt(squares + kNormEpsilon); }

// `ceiling` is 0 if beta is already b. Otherwise b = ceiling sigmoid(beta), with a ceiling of 1 or 2.
SENNIT_DEVICE Activation activate_beta(float beta, float ceiling) {
  if (ceiling == 0.0f) return {beta, 1.0f};
  const Activation unit = sigmoid(beta);
  return {ceiling * unit.value, ceiling * unit.slope};
}

// A log decay a, no lower than the floor. Both slopes are 0 where the floor applies.
struct Gate {
  float log_decay;
  float slope;        // da / dg, which is also da / d dt_bias
  float a_log_slope;  // da / d A_log
};

SENNIT_DEVICE Gate apply_floor(Gate gate) {
  const bool low = gate.log_decay < kLogDecayFloor;
  return {low ? kLogDecayFloor : gate.log_decay, low ? 0.0f : gate.slope, low ? 0.0f : gate.a_log_slope};
}

// In the gates, x = g + dt_bias and rate = exp(A_log).
SENNIT_DEVICE Gate plain_gate(float g) { return apply_floor({g, 1.0f, 0.0f}); }

SENNIT_DEVICE Gate unbounded_gate(float x, float rate) {
  const Activation soft = softplus(x);
  return apply_floor({-rate * soft.value, -rate * soft.slope, -rate * soft.value});
}

// Has no floor. It serves as it is where lower_bound is known to be above the floor.
SENNIT_DEVICE Gate bounded_gate(float x, float rate, float lower_bound) {
  const Activation unit = sigmoid(rate * x);
  const float slope = lower_bound * rate * unit.slope;
  return {lower_bound * unit.value, slope, slope == 0.0f ? 0.0f : slope * x};
}

}  // namespace sennit::delta_rule
