// Activations and their slopes. Each keeps its relative accuracy where its value or its slope is tiny, takes infinite
// inputs, and passes NaN on. Results that a caller does not use cost nothing.
#pragma once

#include "primitives/math.cuh"

namespace sennit {

constexpr float kLog2E = 1.44269504f;

SENNIT_DEVICE float fast_exp(float x) { return fast_exp2(x * kLog2E); }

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

// x sigmoid(x). Unlike the others, it gives NaN for infinite inputs, as the formula does.
SENNIT_DEVICE Activation silu(float x) {
  const Activation unit = sigmoid(x);
  return {x * unit.value, fmaf(x, unit.slope, unit.value)};
}

// Either, without a branch.
SENNIT_DEVICE Activation sigmoid_or_silu(float x, bool is_sigmoid) {
  const Activation unit = sigmoid(x);
  const float factor = is_sigmoid ? 1.0f : x;
  return {factor * unit.value, fmaf(factor, unit.slope, is_sigmoid ? 0.0f : unit.value)};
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

}  // namespace sennit
