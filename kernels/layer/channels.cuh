// The two ways in which a thread moves its channels of a row. Kernels are written once, for both.
//
// `request` starts a row on its way to a slot of shared memory that only this thread uses, and `take` reads it after
// `wait`. So many rows are in flight at no cost in registers, and there is no barrier.
#pragma once

#include "layer/params.cuh"
#include "primitives/async_copy.cuh"
#include "tiles/runs.cuh"

namespace sennit::layer {

using Piece = Vector<uint32_t, kPieceChannels / 2>;

// Eight channels of bf16 or fp16, in one aligned access.
template <int Dtype>
struct Pieces {
  static constexpr int kCount = kPieceChannels;
  using Values = float[kCount];

  static SENNIT_DEVICE int64_t index(const ChannelRows& of, int64_t batch, int64_t row, int channel) {
    return batch * of.batch_stride + row * of.row_stride + channel;
  }
  static SENNIT_DEVICE void load(Values& x, const ChannelRows& of, int64_t index) {
    Run<kCount> run;
    run.fetch(of.data, index, Dtype);
    run.unpack(x, Dtype);
  }
  static SENNIT_DEVICE void store(const ChannelRows& of, int64_t index, const Values& x) {
    store_run(of.data, index, Dtype, x);
  }

  static SENNIT_DEVICE void request(Piece* slot, const ChannelRows& of, int64_t index, bool present) {
    copy_async(shared_address(slot), static_cast<const uint16_t*>(of.data) + index, present);
  }
  static SENNIT_DEVICE void commit() { copy_commit(); }
  template <int Pending>
  static SENNIT_DEVICE void wait() {
    copy_wait<Pending>();
  }
  static SENNIT_DEVICE void take(Values& x, const Piece* slot, const ChannelRows&, int64_t, bool) {
    Run<kCount>{*slot}.unpack(x, Dtype);
  }
};

// One channel of any float dtype and strides, read when it is needed.
struct Singles {
  static constexpr int kCount = 1;
  using Values = float[kCount];

  static SENNIT_DEVICE int64_t index(const ChannelRows& of, int64_t batch, int64_t row, int channel) {
    return batch * of.batch_stride + row * of.row_stride + channel * of.channel_stride;
  }
  static SENNIT_DEVICE void load(Values& x, const ChannelRows& of, int64_t index) {
    x[0] = load_float(of.data, index, of.dtype);
  }
  static SENNIT_DEVICE void store(const ChannelRows& of, int64_t index, const Values& x) {
    store_float(of.data, index, of.dtype, x[0]);
  }

  static SENNIT_DEVICE void request(Piece*, const ChannelRows&, int64_t, bool) {}
  static SENNIT_DEVICE void commit() {}
  template <int Pending>
  static SENNIT_DEVICE void wait() {}
  static SENNIT_DEVICE void take(Values& x, const Piece*, const ChannelRows& of, int64_t index, bool present) {
    x[0] = present ? load_float(of.data, index, of.dtype) : 0.0f;
  }
};

// A row's place in tensors [batch, inner, channels], from its number among all rows.
struct Stack {
  int64_t batch, row;

  static SENNIT_DEVICE Stack wide(int64_t number, int64_t inner) { return {number / inner, number % inner}; }
  // Cheaper, for numbers of 32 bits.
  static SENNIT_DEVICE Stack narrow(uint32_t number, uint32_t inner) { return {number / inner, number % inner}; }

  SENNIT_DEVICE int64_t start(const ChannelRows& of) const { return batch * of.batch_stride + row * of.row_stride; }

  // One element of a tensor that may be null.
  SENNIT_DEVICE float read(const ChannelRows& of, int channel) const {
    return of.data ? load_float(of.data, Singles::index(of, batch, row, channel), of.dtype) : 0.0f;
  }
  SENNIT_DEVICE void write(const ChannelRows& of, int channel, float value) const {
    if (of.data) store_float(of.data, Singles::index(of, batch, row, channel), of.dtype, value);
  }
};

// Channels `first`, `first + step` and so on of a row of weights, with zeros from channel `end` on. The dtype is tested
// once, so that the loads do not wait for each other. It is not fp64.
template <int N>
SENNIT_DEVICE void load_weights(float (&x)[N], const ChannelRows& of, int row, int first, int step, int end) {
  const auto load_as = [&](int dtype) {
#pragma unroll
    for (int i = 0; i < N; ++i)
      x[i] = load_float(of.data, Singles::index(of, 0, row, min(first + i * step, end - 1)), dtype);
  };
  const bool given = of.data && row >= 0;
  if (given && of.dtype == kBFloat16) load_as(kBFloat16);
  if (given && of.dtype == kFloat16) load_as(kFloat16);
  if (given && of.dtype == kFloat32) load_as(kFloat32);
#pragma unroll
  for (int i = 0; i < N; ++i) x[i] = given && first + i * step < end ? x[i] : 0.0f;
}

template <int N>
SENNIT_DEVICE void round_run(float (&x)[N], int dtype) {
  const auto round_to = [&](int known) {
#pragma unroll
    for (float& each : x) each = rounded(each, known);
  };
  if (dtype == kBFloat16) round_to(kBFloat16);
  if (dtype == kFloat16) round_to(kFloat16);
}

// sum += a b
template <int N>
SENNIT_DEVICE void add_products(float (&sum)[N], const float (&a)[N], const float (&b)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) sum[i] = fmaf(a[i], b[i], sum[i]);
}

template <int N>
SENNIT_DEVICE void add(float (&sum)[N], const float (&x)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) sum[i] += x[i];
}

template <int N>
SENNIT_DEVICE void assign(float (&target)[N], const float (&x)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) target[i] = x[i];
}

}  // namespace sennit::layer
