// How the host describes a tensor to a kernel.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

// The tags of element types. They are the discriminants of Rust's DType.
constexpr int kFloat32 = 0;
constexpr int kFloat16 = 1;
constexpr int kBFloat16 = 2;
constexpr int kFloat64 = 3;
constexpr int kInt32 = 4;
constexpr int kInt64 = 5;

// A tensor [B, T, heads, ...] that is dense in what follows the heads. Strides count elements.
struct TokenRows {
  const void* data;
  int64_t batch_stride;
  int64_t token_stride;
  int64_t head_stride;
  int32_t dtype;
};

// A dense array, or null.
struct DenseArray {
  void* data;
  int32_t dtype;
};

}  // namespace sennit
