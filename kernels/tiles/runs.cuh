// Reads inputs whose dtype is known only at run time. Fetching the bits and converting them are separate steps, so
// that a thread can have all of its loads in flight before it waits for the first.
#pragma once

#include "primitives/warp.cuh"
#include "tiles/elements.cuh"

namespace sennit {

using Quad = Vector<float, 4>;

// A narrower Index is cheaper, where the host has checked that it reaches every element.
template <class Index = int64_t>
SENNIT_DEVICE Index row_index(const TokenRows& rows, uint32_t batch, uint32_t token, uint32_t head) {
  return batch * static_cast<Index>(rows.batch_stride) + token * static_cast<Index>(rows.token_stride) +
         head * static_cast<Index>(rows.head_stride);
}

// One element of any float dtype, which is 0 until fetched. It is read in pieces of 16 bits from the top, the same
// piece again if there are no more, because loads that depend on the dtype would wait for each other.
struct Element {
  uint32_t top = 0;
  uint32_t second = 0;
  uint32_t third = 0;

  SENNIT_DEVICE void fetch(const void* base, int64_t index, int dtype) {
    const int count = dtype == kFloat64 ? 4 : dtype == kFloat32 ? 2 : 1;
    const uint16_t* pieces = static_cast<const uint16_t*>(base) + index * count;
    top = pieces[count - 1];
    second = pieces[max(count - 2, 0)];
    third = pieces[max(count - 3, 0)];
  }

  SENNIT_DEVICE float value(int dtype) const {
    if (dtype == kFloat16) return fp16_to_float(static_cast<uint16_t>(top));
    const uint32_t bits = top << 16 | (dtype == kBFloat16 ? 0 : second);
    if (dtype != kFloat64) return bits_float(bits);
    return static_cast<float>(__builtin_bit_cast(double, static_cast<uint64_t>(bits) << 32 | third << 16));
  }
};

// An int32 or int64, fetched and converted in separate steps like an Element.
struct Integer {
  int32_t low = 0;
  int32_t high = 0;

  SENNIT_DEVICE void fetch(const DenseArray& array, uint32_t index) {
    const uint32_t wide = array.dtype == kInt64;
    low = static_cast<const int32_t*>(array.data)[index << wide];
    high = static_cast<const int32_t*>(array.data)[(index << wide) + wide];
  }
  SENNIT_DEVICE int64_t value(const DenseArray& array) const {
    if (array.dtype != kInt64) return low;
    return static_cast<int64_t>(static_cast<uint64_t>(high) << 32 | static_cast<uint32_t>(low));
  }
};

// N consecutive elements of bf16, fp16 or fp32, at an index that is a multiple of N. They are 0 until fetched.
template <int N>
struct Run {
  using Half = Vector<uint32_t, N / 2>;
  Half first = {};
  Half second = {};

  SENNIT_DEVICE void fetch(const void* base, int64_t index, int dtype) {
    const Half* halves =
        reinterpret_cast<const Half*>(static_cast<const uint16_t*>(base) + (dtype == kFloat32 ? 2 * index : index));
    first = halves[0];
    if (dtype == kFloat32) second = halves[1];
  }

  SENNIT_DEVICE void unpack(float (&x)[N], int dtype) const {
    if (dtype == kBFloat16) {
#pragma unroll
      for (int i = 0; i < N; ++i) x[i] = i % 2 ? high_bf16(first.at[i / 2]) : low_bf16(first.at[i / 2]);
    } else if (dtype == kFloat16) {
#pragma unroll
      for (int i = 0; i < N; ++i) x[i] = fp16_to_float(static_cast<uint16_t>(first.at[i / 2] >> (i % 2 * 16)));
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) x[i] = bits_float((i < N / 2 ? first : second).at[i % (N / 2)]);
    }
  }
};

// Copies N floats to or from an address that is aligned to them, or to 16 bytes, in the widest accesses.
template <int N>
SENNIT_DEVICE void write_floats(float* target, const float (&x)[N]) {
  constexpr int kStep = N < 4 ? N : 4;
#pragma unroll
  for (int i = 0; i < N; i += kStep) {
    Vector<float, kStep> piece;
#pragma unroll
    for (int j = 0; j < kStep; ++j) piece.at[j] = x[i + j];
    *reinterpret_cast<Vector<float, kStep>*>(target + i) = piece;
  }
}
template <int N>
SENNIT_DEVICE void read_floats(float (&x)[N], const float* source) {
  constexpr int kStep = N < 4 ? N : 4;
#pragma unroll
  for (int i = 0; i < N; i += kStep) {
    const auto piece = *reinterpret_cast<const Vector<float, kStep>*>(source + i);
#pragma unroll
    for (int j = 0; j < kStep; ++j) x[i + j] = piece.at[j];
  }
}

// The inverse of Run.
template <int N>
SENNIT_DEVICE void store_run(void* base, int64_t index, int dtype, const float (&x)[N]) {
  if (dtype == kFloat32) return write_floats(static_cast<float*>(base) + index, x);
  Vector<uint32_t, N / 2> pairs;
#pragma unroll
  for (int i = 0; i < N; i += 2) {
    pairs.at[i / 2] = dtype == kBFloat16 ? pack_bf16(x[i], x[i + 1])
                                         : float_to_fp16(x[i]) | static_cast<uint32_t>(float_to_fp16(x[i + 1])) << 16;
  }
  *reinterpret_cast<Vector<uint32_t, N / 2>*>(static_cast<uint16_t*>(base) + index) = pairs;
}

SENNIT_DEVICE float load_or_zero(const DenseArray& array, int index) {
  return array.data ? load_float(array.data, index, array.dtype) : 0.0f;
}

template <int N>
SENNIT_DEVICE float dot(const float (&x)[N], const float (&y)[N]) {
  float sum = x[0] * y[0];
#pragma unroll
  for (int i = 1; i < N; ++i) sum = fmaf(x[i], y[i], sum);
  return sum;
}

// Gives every lane the sum over the lanes whose numbers differ from its own only in the bits from First up to End.
template <int First, int End>
SENNIT_DEVICE float sum_lanes(float x) {
#pragma unroll
  for (int bit = First; bit < End; bit *= 2) x += shuffle_xor(x, bit);
  return x;
}

}  // namespace sennit
