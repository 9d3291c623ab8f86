// The projections of one token that share an input, with the norm before them and the small step after them.
//
// A block owns a slab of a few rows, and a thread every 128th run of their columns. The slab is copied to shared memory
// before the wait for the input, so the weights of later kernels stream in while earlier ones compute. A thread reads
// only what it copied itself.
#pragma once

#include "decoder/common.cuh"
#include "primitives/async_copy.cuh"

namespace sennit::decoder {

constexpr int kMatvecWarps = kMatvecThreads / 32;
constexpr int kColumnStep = kMatvecThreads * kRun;

// It is followed by the slab, and then by the norm's 1 + weight in fp32.
struct MatvecHeader {
  float sums[kMatvecWarps][kMostSlabRows];
  float squares[kMatvecWarps];
};
static_assert(sizeof(MatvecHeader) <= kMatvecHeaderBytes);

// A gated slab has rows of the first projection in its first half, and the same rows of the second in the other.
template <int Rows>
struct Slab {
  int projection = 0;
  int first_row;
  bool gated;

  SENNIT_DEVICE explicit Slab(const MatvecParams& p) : gated(p.finish == kFinishGated) {
    first_row = blockIdx.x * (gated ? Rows / 2 : Rows);
    while (!gated && first_row >= p.projections[projection].rows) {
      first_row -= (p.projections[projection++].rows + Rows - 1) / Rows * Rows;
    }
  }
  SENNIT_DEVICE int projection_of(int slot) const { return gated ? slot / (Rows / 2) : projection; }
  SENNIT_DEVICE int row_of(int slot) const { return first_row + (gated ? slot % (Rows / 2) : slot); }
};

// Sums each of N values over the warp. Lane l is left with value l % N in x[0].
template <int N, int Count>
SENNIT_DEVICE void sum_and_deal(float (&x)[Count]) {
  if constexpr (N == 1) {
    x[0] = sum_lanes<Count, 32>(x[0]);
  } else {
    const bool upper = threadIdx.x & (N / 2);
#pragma unroll
    for (int i = 0; i < N / 2; ++i)
      x[i] = (upper ? x[i + N / 2] : x[i]) + shuffle_xor(upper ? x[i] : x[i + N / 2], N / 2);
    sum_and_deal<N / 2>(x);
  }
}

// One channel of the convolution. Taps are aligned at the newest input, and the missing ones are zero.
struct Channel {
  float filter[kMostTaps] = {};
  Element history[kMostTaps - 1];

  SENNIT_DEVICE void fetch_filter(const Convolution& c, int row, int rows, int dtype) {
    Element taps[kMostTaps];
    const uint8_t* inputs = static_cast<const uint8_t*>(c.history);
#pragma unroll
    for (int age = 0; age < kMostTaps; ++age) {
      if (age >= c.taps) continue;
      taps[age].fetch(c.filter.data, (row + 1) * c.taps - 1 - age, c.filter.dtype);
      if (age > 0) prefetch_line(inputs + ((age - 1) * rows + row) * element_bytes(dtype));
    }
#pragma unroll
    for (int age = 0; age < kMostTaps; ++age) filter[age] = taps[age].value(c.filter.dtype);
  }
  SENNIT_DEVICE void fetch_history(const Convolution& c, int row, int rows, int dtype) {
#pragma unroll
    for (int age = 1; age < kMostTaps; ++age) {
      if (age < c.taps) history[age - 1].fetch(c.history, (c.taps - 1 - age) * rows + row, dtype);
    }
  }
  SENNIT_DEVICE float step(const Convolution& c, int row, int rows, int dtype, float newest) const {
    float sum = 0.0f;
#pragma unroll
    for (int age = 0; age < kMostTaps; ++age) {
      const float x = age == 0 ? newest : history[max(age - 1, 0)].value(dtype);
      sum = fmaf(filter[age], x, sum);
      if (age + 1 < c.taps) store_float(c.history, (c.taps - 2 - age) * rows + row, dtype, x);
    }
    return silu(sum).value;
  }
};

template <int Rows>
SENNIT_DEVICE void request_slab(const MatvecParams& p, const Slab<Rows>& slab, uint8_t* shared, int dtype) {
  const int size = element_bytes(dtype), row_bytes = p.columns * size;
#pragma unroll
  for (int slot = 0; slot < Rows; ++slot) {
    const Projection& projection = p.projections[slab.projection_of(slot)];
    const int row = slab.row_of(slot);
    const uint8_t* source = static_cast<const uint8_t*>(projection.weight) + int64_t{row} * row_bytes;
    const uint32_t target = shared_address(shared) + slot * row_bytes;
#pragma unroll 1
    for (int at = threadIdx.x * kRun * size; at < row_bytes; at += kColumnStep * size) {
      copy_async(target + at, source + at, row < projection.rows);
      if (dtype == kFloat32) copy_async(target + at + 16, source + at + 16, row < projection.rows);
    }
  }
  copy_commit();
}

// Calls use(column, values) for each of this thread's runs of x, with Batch loads in flight.
template <int Batch, class Use>
SENNIT_DEVICE void for_runs_of_x(const MatvecParams& p, int dtype, Use use) {
#pragma unroll 1
  for (int first = threadIdx.x * kRun; first < p.columns; first += Batch * kColumnStep) {
    Run<kRun> runs[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      if (first + i * kColumnStep < p.columns) runs[i].fetch(p.x, first + i * kColumnStep, dtype);
    }
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      if (first + i * kColumnStep >= p.columns) break;
      float x[kRun];
      runs[i].unpack(x, dtype);
      use(first + i * kColumnStep, x);
    }
  }
}

template <class Order, int Rows>
SENNIT_DEVICE void multiply_slab(const MatvecParams& p, int dtype) {
  constexpr int kBatch = Rows > 4 ? kMostSlabRows / Rows : 4;
  MatvecHeader& header = shared_memory<MatvecHeader>();
  uint8_t* weights = reinterpret_cast<uint8_t*>(&header) + kMatvecHeaderBytes;
  float* factors = reinterpret_cast<float*>(weights + Rows * p.columns * element_bytes(dtype));
  const Slab<Rows> slab(p);
  request_slab(p, slab, weights, dtype);
  Order::release();

  // The first threads each finish a row.
  const int slot = threadIdx.x % Rows, row = slab.row_of(slot);
  const Projection& projection = p.projections[slab.projection_of(slot)];
  const bool finishes = threadIdx.x < Rows && row < projection.rows;
  const bool convolves = finishes && p.finish == kFinishConvolution && slab.projection == 0;
  Channel channel;
  if (convolves) channel.fetch_filter(p.convolution, row, projection.rows, dtype);
  const bool normed = p.norm.weight.data;
#pragma unroll 1
  for (int column = threadIdx.x * kRun; normed && column < p.columns; column += kColumnStep) {
    float weight[kRun];
    load_run(weight, p.norm.weight.data, column, p.norm.weight.dtype);
#pragma unroll
    for (float& value : weight) value += 1.0f;
    write_floats(factors + column, weight);
  }

  Order::wait();
  Element residual;
  if (finishes && p.finish == kFinishResidual) residual.fetch(p.residual, row, dtype);
  if (convolves) channel.fetch_history(p.convolution, row, projection.rows, dtype);
  float scale = 0.0f;
  if (normed) {
    float squares = 0.0f;
    for_runs_of_x<kBatch>(p, dtype, [&](int, float (&x)[kRun]) { squares += dot(x, x); });
    scale = inverse_rms(sum_block<kMatvecThreads>(squares, header.squares), p.columns, p.norm.eps);
  }

  copy_wait<0>();
  float sums[Rows] = {};
  for_runs_of_x<kBatch>(p, dtype, [&](int column, float (&x)[kRun]) {
    float values[kRun];
    if (normed) {
      read_floats(values, factors + column);
#pragma unroll
      for (int i = 0; i < kRun; ++i) x[i] = rounded(x[i] * scale * values[i], dtype);
      if (blockIdx.x == 0) store_run(p.norm.out, column, dtype, x);
    }
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      load_run(values, weights, r * p.columns + column, dtype);
#pragma unroll
      for (int i = 0; i < kRun; ++i) sums[r] = fmaf(values[i], x[i], sums[r]);
    }
  });
  sum_and_deal<Rows>(sums);
  if (threadIdx.x % 32 < Rows) header.sums[threadIdx.x / 32][slot] = sums[0];
  sync_block();
  if (threadIdx.x >= 32) return;

  float value = 0.0f;
#pragma unroll
  for (int warp = 0; warp < kMatvecWarps; ++warp) value += header.sums[warp][slot];
  value = rounded(value, dtype);
  const float up = shuffle_xor(value, Rows / 2);
  if (!finishes) return;
  const bool is_gate = slab.gated && slot < Rows / 2;
  if (is_gate) value = rounded(silu(value).value, dtype);
  store_float(projection.out, row, dtype, value);
  if (is_gate) store_float(p.result, row, dtype, value * up);
  if (p.finish == kFinishResidual) store_float(p.result, row, dtype, value + residual.value(dtype));
  if (convolves) store_float(p.result, row, dtype, channel.step(p.convolution, row, projection.rows, dtype, value));
}

template <class Order>
SENNIT_DEVICE void multiply(const MatvecParams& p, int dtype) {
  if (p.slab_rows == 16) return multiply_slab<Order, 16>(p, dtype);
  if (p.slab_rows == 8) return multiply_slab<Order, 8>(p, dtype);
  if (p.slab_rows == 4) return multiply_slab<Order, 4>(p, dtype);
  multiply_slab<Order, 2>(p, dtype);
}

}  // namespace sennit::decoder
