// One element between an expert's two products, and the 16-bit formats that hold it.
#pragma once

#include "experts/params.cuh"
#include "tiles/activations.cuh"

namespace sennit::experts {

SENNIT_DEVICE Activation activate(float x, bool relu2) {
  const float positive = x <= 0.0f ? 0.0f : x;
  const Activation smooth = silu(x);
  return {relu2 ? positive * positive : smooth.value, relu2 ? 2.0f * positive : smooth.slope};
}

// Without a gate, `gate` is the one projection and `up` is 1.
SENNIT_DEVICE float hidden_of(float gate, float up, float scale, bool relu2) {
  return activate(gate, relu2).value * up * scale;
}

struct UnitGradients {
  float gate, up, scale;
  float hidden;  // the forward's again
};

SENNIT_DEVICE UnitGradients unit_gradients(float gate, float up, float scale, float d_hidden, bool relu2) {
  const Activation act = activate(gate, relu2);
  const float unscaled = act.value * up, d_unscaled = d_hidden * scale;
  return {d_unscaled * up * act.slope, d_unscaled * act.value, d_hidden * unscaled, unscaled * scale};
}

template <int DType>
SENNIT_DEVICE uint32_t pack_pair(float low, float high) {
  return DType == kBFloat16 ? pack_bf16(low, high) : pack_fp16(low, high);
}

template <int DType>
SENNIT_DEVICE float half_of(uint32_t pair, int half) {
  if constexpr (DType == kBFloat16) return half ? high_bf16(pair) : low_bf16(pair);
  return half ? high_fp16(pair) : low_fp16(pair);
}

}  // namespace sennit::experts
