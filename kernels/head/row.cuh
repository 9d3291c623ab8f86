// How a block reads a row of logits as scores, and writes its gradient.
#pragma once

#include "head/sums.cuh"
#include "primitives/async_copy.cuh"

namespace sennit::head {

// Near 0 it is a series, because the quotient would cancel.
SENNIT_DEVICE float precise_tanh(float x) {
  const float tail = fast_exp(-2.0f * fabsf(x)), far = (1.0f - tail) * fast_reciprocal(1.0f + tail), square = x * x;
  const float series = fmaf(fmaf(fmaf(62.f / 2835, square, -17.f / 315), square, 2.f / 15), square, -1.f / 3);
  return fabsf(x) < 0.25f ? fmaf(series * square, x, x) : x < 0.0f ? -far : far;
}

// Turns logits into scores, and gives tanh's slopes if there is a cap.
template <int N>
SENNIT_DEVICE void score(const LogitParams& p, float (&z)[N], float (&slope)[N]) {
  if (p.softcap != 0.0f) {
    const float inverse = fast_reciprocal(p.softcap);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float unit = precise_tanh(z[i] * inverse);
      z[i] = unit * p.softcap, slope[i] = fmaf(-unit, unit, 1.0f);
    }
  }
  if (p.scale != 1.0f) {
#pragma unroll
    for (float& each : z) each *= p.scale;
  }
}

// A thread's pieces of a row, by their step. One that is not whole and aligned moves element by element and skips the
// slots, so the layout changes no bit. The kernel for fp32 serves fp64 in that way.
template <int Dtype>
struct Row {
  static constexpr int N = Dtype == kFloat32 ? 4 : 8;
  using Piece = Vector<uint32_t, 4>;

  const LogitParams& p;
  Piece* slots;
  int dtype;
  int64_t source, target;   // where the row starts in the logits and in the gradient
  int read_end, write_end;  // Pieces that start before these move whole.

  SENNIT_DEVICE Row(const LogitParams& p, uint8_t* shared)
      : p(p), slots(reinterpret_cast<Piece*>(shared) + threadIdx.x), dtype(Dtype == kFloat32 ? p.dtype : Dtype) {
    source = start(p.logits), read_end = whole_end(p.logits, source);
    target = start(p.gradient), write_end = whole_end(p.gradient, target);
  }
  SENNIT_DEVICE int64_t start(const LogitRows& of) const {
    return blockIdx.x / p.inner * of.batch_stride + blockIdx.x % p.inner * of.row_stride;
  }
  SENNIT_DEVICE int whole_end(const LogitRows& of, int64_t index) const {
    const bool is_aligned = (reinterpret_cast<uint64_t>(of.data) + index * (16 / N)) % 16 == 0;
    return dtype == Dtype && of.class_stride == 1 && is_aligned ? p.classes / N * N : 0;
  }

  SENNIT_DEVICE int steps() const { return (p.classes - 1) / (N * blockDim.x) + 1; }
  SENNIT_DEVICE int first(int step) const { return (step * blockDim.x + threadIdx.x) * N; }
  SENNIT_DEVICE Piece* slot(int step) const {
    return slots + min(step, p.held + ((step - p.held) & (kLogitRing - 1))) * blockDim.x;
  }
  SENNIT_DEVICE float logit(int index) const {
    return load_float(p.logits.data, source + index * p.logits.class_stride, dtype);
  }

  SENNIT_DEVICE void request(int step, bool is_wanted = true) const {
    const auto* bytes = static_cast<const uint8_t*>(p.logits.data);
    if (is_wanted && first(step) < read_end)
      copy_async(shared_address(slot(step)), bytes + (source + first(step)) * (16 / N));
    copy_commit();
  }
  // Past the row's end it gives zeros.
  SENNIT_DEVICE void take(float (&u)[N], int step) const {
    copy_wait<kLogitRing - 1>();
    if (first(step) >= read_end) {
#pragma unroll
      for (int i = 0; i < N; ++i) u[i] = first(step) + i < p.classes ? logit(first(step) + i) : 0.0f;
    } else if constexpr (Dtype == kFloat32) {
      const Piece piece = *slot(step);
#pragma unroll
      for (int i = 0; i < N; ++i) u[i] = bits_float(piece.at[i]);
    } else {
      Run<N>{*slot(step)}.unpack(u, Dtype);
    }
  }
  SENNIT_DEVICE void write(int step, const float (&du)[N]) const {
    if (first(step) < write_end) return store_run(p.gradient.data, target + first(step), Dtype, du);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int index = first(step) + i;
      if (index < p.classes) store_float(p.gradient.data, target + index * p.gradient.class_stride, dtype, du[i]);
    }
  }
};

}  // namespace sennit::head
