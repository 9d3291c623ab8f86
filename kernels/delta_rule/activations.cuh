// The activations that the delta-rule kernels fuse. Each keeps its relative accuracy where its value or its slope is
// tiny, takes infinite inputs, and passes NaN on. Results that a caller does not use cost nothing.
#pragma once

#include "primitives/math.cuh"

namespace sennit::delta_rule {

constexpr float kLog2E = 1.44269504f;
constexpr float kLogDecayFloor = -30.0f;
constexpr float kNormEpsilon = 1e-6f;

SENNIT_DEVICE float fast_exp(float x) { return fast_exp2(x * kLog2E); }

// What the fused L2 norm multiplies by, given the sum of squares.
SENNIT_DEVICE float inverse_norm(float squares) { return fast_rsqrt(squares + kNormEpsilon); }

struct Activation {
  float value;
  float slope;  // d value / d input
};

// Built on exp(-|x|), so that neither tail is a difference of nearly equal numbers.
SENNIT_DEVICE Activation sigmoid(float x) {
  const float tail = fast_exp(-fabsf(x));
  const float large = fast_reciprocal(1.0f + tail);
  const float small = tail * large;
  return {x >= 0.0f ? large : small, small * large};
}

// log(1 + x) for x in [0, 1], to a relative error of 3e-7. The hardware's logarithm has only absolute accuracy near 1.
SENNIT_DEVICE float log_one_plus(float x) {
  float ratio = -0.00854356401f;
  ratio = fmaf(ratio, x, 0.0441569164f);
  ratio = fmaf(ratio, x, -0.107874095f);
  ratio = fmaf(ratio, x, 0.177684531f);
  ratio = fmaf(ratio, x, -0.245093018f);
  ratio = fmaf(ratio, x, 0.33279556f);
  ratio = fmaf(ratio, x, -0.499979287f);
  return fmaf(ratio, x, 1.0f) * x;
}

SENNIT_DEVICE Activation softplus(float x) {
  return {fmaxf(x, 0.0f) + log_one_plus(fast_exp(-fabsf(x))), sigmoid(x).value};
}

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
