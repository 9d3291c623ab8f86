// A block's share of a state: Height lines of Width fp32 numbers, in the registers of Width threads.
//
// The scans take rows of S [V, K] as lines and the gradients take columns, so every sum runs along a line and stays
// inside a warp. A thread holds Height / 4 numbers of each of 4 lines, which uses each operand from shared memory 4
// times. Neighbouring lanes hold the same numbers of different lines, so they read the same operands. The four quarters
// of a warp keep their 4 lines in different orders, which lets them trade partial sums without selecting registers.
#pragma once

#include "delta_rule/portable/params.cuh"
#include "delta_rule/recurrence/inputs.cuh"

namespace sennit::delta_rule::portable {

// A matrix in global memory, as a slab sees it. Both counts are multiples of 8, and may exceed the slab's.
struct Lines {
  int count;
  int length;
  int line_stride;
  int step_stride;
};

template <int Width, int Height = kPortableLines>
struct Slab {
  static constexpr int kAlong = Height / 4;
  static constexpr int kSlices = Width / kAlong;  // lanes that share a line
  static constexpr int kGroups = 32 / kSlices;    // groups of 4 lines in a warp

  using Along = float[kAlong];  // this thread's part of a vector that runs along the lines
  using Across = float[4];      // and of one with a number for each line

  float at[4][kAlong];

  // Line 0 is the thread's own: it receives that line's sums.
  static SENNIT_DEVICE int line(int r) {
    const int lane = threadIdx.x % 32;
    return (threadIdx.x / 32 * kGroups + lane % kGroups) * 4 + (r ^ (lane / 8));
  }
  static SENNIT_DEVICE int position(int c) { return (c / 4 * kSlices + threadIdx.x % 32 / kGroups) * 4 + c % 4; }

  // True for one of the threads that own each line.
  static SENNIT_DEVICE bool leads() { return threadIdx.x % 8 < kGroups; }

  static SENNIT_DEVICE void read_along(Along& x, const float* vector) {
#pragma unroll
    for (int c = 0; c < kAlong; c += 4) {
      const Quad quad = *reinterpret_cast<const Quad*>(vector + position(c));
#pragma unroll
      for (int i = 0; i < 4; ++i) x[c + i] = quad.at[i];
    }
  }
  static SENNIT_DEVICE void read_across(Across& x, const float* vector) {
#pragma unroll
    for (int r = 0; r < 4; ++r) x[r] = vector[line(r)];
  }

  // From each thread's sums over its part of 4 lines, the whole sum of its own line.
  static SENNIT_DEVICE float gather(const Across& sums) {
    const float even = sums[0] + shuffle_xor(sums[2], 16);
    const float odd = sums[1] + shuffle_xor(sums[3], 16);
    return sum_lanes<kGroups, 8>(even + shuffle_xor(odd, 8));
  }

  // From a number for each thread's own line, those of all its 4 lines.
  static SENNIT_DEVICE void spread(Across& x, float own) {
    x[0] = own;
#pragma unroll
    for (int r = 1; r < 4; ++r) x[r] = shuffle_xor(own, 8 * r);
  }

  template <class Function>
  static SENNIT_DEVICE void for_each(Function function) {
#pragma unroll
    for (int c = 0; c < kAlong; ++c) {
#pragma unroll
      for (int r = 0; r < 4; ++r) function(r, c);
    }
  }

  // The product of the thread's own line with a vector.
  SENNIT_DEVICE float project(const Along& x) const {
    Across sums = {};
    for_each([&](int r, int c) { sums[r] = fmaf(at[r][c], x[c], sums[r]); });
    return gather(sums);
  }

  SENNIT_DEVICE void add_outer(const Across& x, const Along& y) {
    for_each([&](int r, int c) { at[r][c] = fmaf(x[r], y[c], at[r][c]); });
  }
  SENNIT_DEVICE void subtract_outer(const Across& x, const Along& y) {
    for_each([&](int r, int c) { at[r][c] = fmaf(-x[r], y[c], at[r][c]); });
  }
  SENNIT_DEVICE void scale(const Along& x) {
    for_each([&](int r, int c) { at[r][c] *= x[c]; });
  }
  SENNIT_DEVICE void scale_lines(const Across& x) {
    for_each([&](int r, int c) { at[r][c] *= x[r]; });
  }

  // Calls function(r, c, offset) for each run of 4 numbers, from at[r][c] on, that lies inside the matrix.
  template <class Function>
  static SENNIT_DEVICE void for_each_quad(const Lines& lines, Function function) {
    if (line(0) >= lines.count) return;
#pragma unroll
    for (int c = 0; c < kAlong; c += 4) {
      if (position(c) >= lines.length) break;
#pragma unroll
      for (int r = 0; r < 4; ++r) function(r, c, line(r) * lines.line_stride + position(c) * lines.step_stride);
    }
  }

  SENNIT_DEVICE void clear() {
    for_each([&](int r, int c) { at[r][c] = 0.0f; });
  }

  // Leaves what lies outside the matrix as it was.
  SENNIT_DEVICE void load(const float* matrix, const Lines& lines) {
    for_each_quad(lines, [&](int r, int c, int offset) {
#pragma unroll
      for (int i = 0; i < 4; ++i) at[r][c + i] = matrix[offset + i * lines.step_stride];
    });
  }

  SENNIT_DEVICE void store(void* base, int64_t index, int dtype, const Lines& lines) const {
    if (lines.step_stride == 1) {
      for_each_quad(lines, [&](int r, int c, int offset) {
        store_run<4>(base, index + offset, dtype, {at[r][c], at[r][c + 1], at[r][c + 2], at[r][c + 3]});
      });
    } else {
      for_each_quad(lines, [&](int r, int c, int offset) {
#pragma unroll
        for (int i = 0; i < 4; ++i) store_float(base, index + offset + i * lines.step_stride, dtype, at[r][c + i]);
      });
    }
  }
};

// How the same threads stage 8 tokens: each takes one token's run of 8 numbers along the lines, and a run across them.
template <int Width, int Height = kPortableLines>
struct Staging {
  static constexpr int kLanes = Width / 8;  // threads to a token
  static constexpr int kAcross = Height / kLanes;
  static_assert(kLanes * kPortableStep == Width);

  static SENNIT_DEVICE int token() { return threadIdx.x / kLanes; }
  static SENNIT_DEVICE int along() { return threadIdx.x % kLanes * 8; }
  static SENNIT_DEVICE int across() { return threadIdx.x % kLanes * kAcross; }
  static SENNIT_DEVICE bool leads() { return threadIdx.x % kLanes == 0; }
  static SENNIT_DEVICE float sum(float x) { return sum_lanes<1, kLanes>(x); }
};

// The g of N neighbouring channels of one token and head, which a scalar gate gives to them all. It is 0 until fetched.
template <int N, bool Scalar>
struct GateRun {
  Run<N> run;
  Element element;

  static SENNIT_DEVICE float bias(const Recurrence& in, int head, int key) {
    return load_or_zero(in.dt_bias, Scalar ? head : head * in.key_size + key);
  }

  SENNIT_DEVICE void fetch(const TokenRows& g, int batch, int token, int head, int key) {
    if constexpr (Scalar) {
      element.fetch(g.data, row_index(g, batch, token, head), g.dtype);
    } else {
      run.fetch(g.data, row_index(g, batch, token, head) + key, g.dtype);
    }
  }

  SENNIT_DEVICE void unpack(float (&x)[N], int dtype) const {
    if constexpr (Scalar) {
#pragma unroll
      for (int i = 0; i < N; ++i) x[i] = element.value(dtype);
    } else {
      run.unpack(x, dtype);
    }
  }
};

template <int N>
SENNIT_DEVICE void write_scaled(float* target, const float (&x)[N], float factor) {
  float scaled[N];
#pragma unroll
  for (int i = 0; i < N; ++i) scaled[i] = x[i] * factor;
  write_floats(target, scaled);
}

}  // namespace sennit::delta_rule::portable
