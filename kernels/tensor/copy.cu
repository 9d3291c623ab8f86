// Copies a tensor between any strides, addresses and float types, or fills it. Indices are copied in their own type.
// A row of threads (x) walks the last dimension, so an index is taken apart once a row and not once an element.
#include "tensor/params.cuh"
#include "tiles/elements.cuh"

namespace sennit::tensor {

SENNIT_DEVICE void copy_element(const CopyParams& p, const void* source, int64_t from, void* target, int64_t to) {
  if (p.target_dtype == kInt32) {
    static_cast<int32_t*>(target)[to] = static_cast<const int32_t*>(source)[from];
  } else if (p.target_dtype == kInt64) {
    static_cast<int64_t*>(target)[to] = static_cast<const int64_t*>(source)[from];
  } else {
    store_float(target, to, p.target_dtype, p.source ? load_float(source, from, p.source_dtype) : p.fill);
  }
}

SENNIT_DEVICE int element_bytes(int dtype) {
  return dtype == kFloat16 || dtype == kBFloat16 ? 2 : dtype == kFloat32 || dtype == kInt32 ? 4 : 8;
}

// The element travels byte by byte, through aligned cells.
SENNIT_DEVICE void copy_misaligned(const CopyParams& p, int64_t from, int64_t to) {
  Vector<uint8_t, 8> in = {}, out = {};
  const int in_bytes = p.source ? element_bytes(p.source_dtype) : 0, out_bytes = element_bytes(p.target_dtype);
  for (int i = 0; i < in_bytes; ++i) in.at[i] = static_cast<const uint8_t*>(p.source)[from * in_bytes + i];
  copy_element(p, in.at, 0, out.at, 0);
  for (int i = 0; i < out_bytes; ++i) static_cast<uint8_t*>(p.target)[to * out_bytes + i] = out.at[i];
}

SENNIT_KERNEL(kCopyThreads, 1) tensor_copy(SENNIT_PARAMS(CopyParams) p) {
  constexpr int kLast = kCopyRank - 1;
  const int64_t step = int64_t{gridDim.x} * blockDim.y;
  for (int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y; row < p.rows; row += step) {
    int64_t source_row = 0, target_row = 0, rest = row;
#pragma unroll
    for (int d = kLast - 1; d >= 0; --d) {
      const int64_t outer = rest / p.sizes[d], index = rest - outer * p.sizes[d];
      source_row += index * p.source_strides[d];
      target_row += index * p.target_strides[d];
      rest = outer;
    }
    for (int64_t i = threadIdx.x; i < p.sizes[kLast]; i += blockDim.x) {
      const int64_t from = source_row + i * p.source_strides[kLast], to = target_row + i * p.target_strides[kLast];
      if (p.misaligned) {
        copy_misaligned(p, from, to);
      } else {
        copy_element(p, p.source, from, p.target, to);
      }
    }
  }
}

}  // namespace sennit::tensor
