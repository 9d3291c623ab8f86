// Loads and stores of single elements whose type is known only at run time. `index` counts elements from `base`.
#pragma once

#include "primitives/math.cuh"
#include "tiles/params.cuh"

namespace sennit {

SENNIT_DEVICE float load_float(const void* base, int64_t index, int dtype) {
  if (dtype == kFloat32) return static_cast<const float*>(base)[index];
  if (dtype == kFloat64) return static_cast<float>(static_cast<const double*>(base)[index]);
  const uint16_t bits = static_cast<const uint16_t*>(base)[index];
  return dtype == kBFloat16 ? low_bf16(bits) : fp16_to_float(bits);
}

SENNIT_DEVICE void store_float(void* base, int64_t index, int dtype, float value) {
  if (dtype == kFloat32) {
    static_cast<float*>(base)[index] = value;
  } else if (dtype == kFloat64) {
    static_cast<double*>(base)[index] = value;
  } else {
    static_cast<uint16_t*>(base)[index] =
        dtype == kBFloat16 ? static_cast<uint16_t>(pack_bf16(value, 0.0f)) : float_to_fp16(value);
  }
}

// What x would be after a store and a load. A fused kernel thus computes from the values that its buffers show.
SENNIT_DEVICE float rounded(float x, int dtype) {
  if (dtype == kBFloat16) return low_bf16(pack_bf16(x, 0.0f));
  return dtype == kFloat16 ? fp16_to_float(float_to_fp16(x)) : x;
}

SENNIT_DEVICE int64_t load_index(const void* base, int64_t index, int dtype) {
  return dtype == kInt32 ? static_cast<const int32_t*>(base)[index] : static_cast<const int64_t*>(base)[index];
}

SENNIT_DEVICE int clamp_offset(int64_t offset, int tokens) {
  return offset < 0 ? 0 : offset > tokens ? tokens : static_cast<int>(offset);
}

// An entry of cu_seqlens, clamped to [0, tokens]. The offset that counts is the running maximum of these.
SENNIT_DEVICE int load_offset(const void* offsets, int64_t index, int dtype, int tokens) {
  return clamp_offset(load_index(offsets, index, dtype), tokens);
}

}  // namespace sennit
