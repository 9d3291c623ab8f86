#pragma once

#include "primitives/base.cuh"

namespace sennit::tensor {

constexpr int kCopyRank = 5;
constexpr int kCopyThreads = 256;
// In tensor_copy_runs a thread moves so many runs of so many elements.
constexpr int kCopyRuns = 4;
constexpr int kCopyRunLength = 8;

// Two tensors of one shape. Strides are in elements, and the last dimension is innermost.
struct CopyParams {
  const void* source;  // Null to write `fill` everywhere.
  void* target;
  int64_t sizes[kCopyRank];
  int64_t source_strides[kCopyRank];
  int64_t target_strides[kCopyRank];
  int64_t rows;  // The product of all sizes but the last.
  int32_t source_dtype;
  int32_t target_dtype;
  float fill;
  bool misaligned;  // Whether either address is not a multiple of its element's size.
};

}  // namespace sennit::tensor
