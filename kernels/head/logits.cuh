// The statistics of a row of logits u, and in the same launch its gradient. With smoothing s and the target y:
//   z = softcap tanh(u / softcap) / temperature      p = softmax(z)      log_prob = (1 - s) log p_y + s mean(log p)
//   dz = d_log_prob ((1 - s) [class = y] + s / V - p) - d_entropy p (log p + entropy)
// A block owns a row, and a thread every blockDim.x-th piece of 16 bytes, which it copies to slots of its own in shared
// memory. Its first `held` pieces stay there, and the others pass through a ring. The gradient walks the row backwards,
// so that what it must read again is what L2 saw last. A piece is written by the thread that has just read it.
#pragma once

#include "faults/checks.cuh"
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

template <int Dtype>
SENNIT_DEVICE Sums sum_row(const LogitParams& p, const Row<Dtype>& row, int target) {
  constexpr int N = Row<Dtype>::N;
  Sums sums;
#pragma unroll
  for (int step = 0; step < kLogitRing; ++step) row.request(step);
#pragma unroll 1
  for (int step = 0; row.first(step) < p.classes; ++step) {
    const int first = row.first(step);
    float z[N], slope[N];
    row.take(z, step);
    row.request(step + kLogitRing);
    score(p, z, slope);
    if (p.all_sums) {
#pragma unroll
      for (int i = 0; i < N; ++i) sums.scores += z[i];
    }
    if (static_cast<uint32_t>(target - first) < N || first + N > p.classes) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (first + i < target) sums.before = fmaxf(sums.before, z[i]);
        if (first + i == target || first + i >= p.classes) z[i] = kNothing;
      }
    }
    float largest = z[0];
#pragma unroll
    for (int i = 1; i < N; ++i) largest = fmaxf(largest, z[i]);
    if (first + N <= target) sums.before = fmaxf(sums.before, largest);
    sums.add(z, largest, p.all_sums);
  }
  copy_wait<0>();
  return sums;
}

template <int Dtype>
SENNIT_DEVICE void write_gradient(const LogitParams& p, const Row<Dtype>& row, int target, const Softmax& softmax,
                                  float d_log_prob, float d_entropy) {
  constexpr int N = Row<Dtype>::N;
  const float even = d_log_prob * p.smoothing / p.classes, weight = -d_log_prob * softmax.share;
  const float at_target = fmaf(d_log_prob, softmax.rest - p.smoothing, even);
#pragma unroll 1
  for (int step = row.steps() - 1; step >= 0; --step) {
    float z[N], slope[N], e[N], du[N];
    row.take(z, step);
    row.request(step - kLogitRing, step - kLogitRing >= p.held);
    score(p, z, slope);
#pragma unroll
    for (int i = 0; i < N; ++i) e[i] = fast_exp(z[i] - softmax.top), du[i] = fmaf(e[i], weight, even);
    if (const uint32_t place = target - row.first(step); place < N) {
#pragma unroll
      for (uint32_t i = 0; i < N; ++i) du[i] = i == place ? at_target : du[i];
    }
    if (p.d_entropy) {
      const float factor = -d_entropy * softmax.share, offset = softmax.entropy - softmax.log_sum;
#pragma unroll
      for (int i = 0; i < N; ++i) du[i] = fmaf(e[i] * factor, bounded(z[i] - softmax.top) + offset, du[i]);
    }
    if (p.softcap != 0.0f) {
#pragma unroll
      for (int i = 0; i < N; ++i) du[i] *= slope[i];
    }
    row.write(step, du);
  }
  copy_wait<0>();
}

SENNIT_DEVICE void write_statistics(const LogitParams& p, float log_prob, float entropy, float squares, float mean,
                                    bool is_top1) {
  if (threadIdx.x != 0) return;
  if (p.log_probs) p.log_probs[blockIdx.x] = log_prob;
  if (p.entropy) p.entropy[blockIdx.x] = entropy;
  if (p.log_sum_sq_probs) p.log_sum_sq_probs[blockIdx.x] = squares;
  if (p.mean_logits) p.mean_logits[blockIdx.x] = mean;
  if (p.is_top1) p.is_top1[blockIdx.x] = is_top1;
}

template <int Dtype>
SENNIT_DEVICE void logit_row(const LogitParams& p) {
  uint8_t* shared = &shared_memory<uint8_t>();
  const Row<Dtype> row(p, shared + kLogitSumBytes);
  const int64_t target = load_index(p.target.data, blockIdx.x, p.target.dtype);
  const bool is_ignored = p.ignores && target == p.ignore_index;
  if (is_ignored || target < 0 || target >= p.classes) {
    // A backward that gives no log_probs follows a forward, which has reported.
    if (!is_ignored && p.log_probs && threadIdx.x == 0)
      report(p.faults, {kFaultTarget, blockIdx.x, target, 0, p.classes});
    const float value = is_ignored ? 0.0f : kNaN;
    write_statistics(p, value, value, value, value, false);
    float values[Row<Dtype>::N];
#pragma unroll
    for (float& each : values) each = value;
#pragma unroll 1
    for (int step = 0; p.gradient.data && step < row.steps(); ++step) row.write(step, values);
    return;
  }

  float own[1] = {row.logit(target)}, slope[1];
  const float d_log_prob = p.d_log_probs ? p.d_log_probs[blockIdx.x] : 0.0f;
  const float d_entropy = p.d_entropy ? p.d_entropy[blockIdx.x] : 0.0f;
  Sums sums = sum_row(p, row, target);
  sums.merge_block(reinterpret_cast<Sums*>(shared));
  score(p, own, slope);
  const Softmax softmax(sums, own[0]);
  const float mean = sums.scores / p.classes;
  float gap = own[0] - softmax.top;
  if (p.smoothing != 0.0f) gap = fmaf(1.0f - p.smoothing, gap, p.smoothing * (mean - softmax.top));
  write_statistics(p, p.sign * (gap - softmax.log_sum), softmax.entropy, softmax.log_sum_sq_probs, mean,
                   softmax.is_top1);
  if (p.gradient.data) write_gradient(p, row, target, softmax, d_log_prob * p.sign * p.scale, d_entropy * p.scale);
}

}  // namespace sennit::head
