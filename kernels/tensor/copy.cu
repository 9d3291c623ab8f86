// Copies a tensor between any strides and float types, or fills it. Indices are copied in their own type.
// A row of threads (x) walks the last dimension, so an index is taken apart once a row and not once an element.
#include "tensor/params.cuh"
#include "tiles/elements.cuh"

namespace sennit::tensor {

SENNIT_DEVICE void copy_element(const CopyParams& p, int64_t from, int64_t to) {
  if (p.target_dtype == kInt32) {
    static_cast<int32_t*>(p.target)[to] = static_cast<const int32_t*>(p.source)[from];
  } else if (p.target_dtype == kInt64) {
    static_cast<int64_t*>(p.target)[to] = static_cast<const int64_t*>(p.source)[from];
  } else {
    store_float(p.target, to, p.target_dtype, p.source ? load_float(p.source, from, p.source_dtype) : p.fill);
  }
}

SENNIT_KERNEL(kCopyThreads, 1) tensor_copy(SENNIT_PARAMS(CopyParams) p) {
  constexpr int kLast = kCopyRank - 1;
  const int64_t step = int64_t{gridDim.x} * blockDim.y;
  for (int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y; row < p.rows; row += step) {
    int64_t from = 0, to = 0, rest = row;
#pragma unroll
    for (int d = kLast - 1; d >= 0; --d) {
      const int64_t outer = rest / p.sizes[d], index = rest - outer * p.sizes[d];
      from += index * p.source_strides[d];
      to += index * p.target_strides[d];
      rest = outer;
    }
    for (int64_t i = threadIdx.x; i < p.sizes[kLast]; i += blockDim.x) {
      copy_element(p, from + i * p.source_strides[kLast], to + i * p.target_strides[kLast]);
    }
  }
}

}  // namespace sennit::tensor
