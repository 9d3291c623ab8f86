// The statistics of a row of logits u, and in the same launch its gradient. With smoothing s and the target y:
//   z = softcap tanh(u / softcap) / temperature      p = softmax(z)      log_prob = (1 - s) log p_y + s mean(log p)
//   dz = d_log_prob ((1 - s) [class = y] + s / V - p) - d_entropy p (log p + entropy)
// A block owns a row, and a thread every blockDim.x-th piece of 16 bytes, which it copies to slots of its own in shared
// memory. Its first `held` pieces stay there, and the others pass through a ring. The gradient walks the row backwards,
// so that what it must read again is what L2 saw last. A piece is written by the thread that has just read it.
#pragma once

#include "faults/checks.cuh"
#include "head/heavy.cuh"

namespace sennit::head {

// The ring's first pieces have been requested.
template <int Dtype>
SENNIT_DEVICE Sums sum_row(const LogitParams& p, const Row<Dtype>& row, int target, Best& best) {
  constexpr int N = Row<Dtype>::N;
  Sums sums;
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
    best.add(largest, step);
  }
  copy_wait<0>();
  return sums;
}

struct Gradient {
  const LogitParams& p;
  const Softmax& softmax;
  const float d_log_prob, d_entropy;
  const float even = d_log_prob * p.smoothing / p.classes, weight = -d_log_prob * softmax.share;
  const float at_target = fmaf(d_log_prob, softmax.rest - p.smoothing, even);

  // Of a run of logits, among which the target is at `place` if that is below N.
  template <int N>
  SENNIT_DEVICE void of(float (&z)[N], uint32_t place, float (&du)[N]) const {
    float slope[N], e[N];
    score(p, z, slope);
#pragma unroll
    for (int i = 0; i < N; ++i) e[i] = fast_exp(z[i] - softmax.top), du[i] = fmaf(e[i], weight, even);
    if (place < N) {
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
  }
};

template <int Dtype>
SENNIT_DEVICE void write_gradient(const LogitParams& p, const Row<Dtype>& row, int target, const Gradient& gradient) {
#pragma unroll 1
  for (int step = row.steps() - 1; step >= 0; --step) {
    float z[Row<Dtype>::N], du[Row<Dtype>::N];
    row.take(z, step);
    row.request(step - kLogitRing, step - kLogitRing >= p.held);
    gradient.of(z, target - row.first(step), du);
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

  float logit = row.logit(target);
  const float d_log_prob = p.d_log_probs ? p.d_log_probs[blockIdx.x] : 0.0f;
  const float d_entropy = p.d_entropy ? p.d_entropy[blockIdx.x] : 0.0f;
  const bool refines = Dtype != kFloat32 && p.weight.data;
  const Refiner<Dtype> refiner{p, row, shared_memory<RowShared>(), static_cast<int>(target)};
#pragma unroll
  for (int step = 0; step < kLogitRing; ++step) row.request(step);
  if (threadIdx.x == 0) refiner.shared.count = 0;
  const float product = refines ? refiner.share(target, threadIdx.x, blockDim.x) : 0.0f;
  Best best;
  Sums sums = sum_row(p, row, target, best);
  sums.product = product;
  sums.merge_block(refiner.shared.warps);
  const bool is_top1 = refiner.score_of(logit) >= sums.top && refiner.score_of(logit) > sums.before;
  if (refines) logit = refiner.better(target, logit, sums.product);
  const bool has_heavy = refines && refiner.refine(sums, best);
  const float own = refiner.score_of(logit);
  const Softmax softmax(sums, own);
  const float mean = sums.scores / p.classes;
  float gap = own - softmax.top;
  if (p.smoothing != 0.0f) gap = fmaf(1.0f - p.smoothing, gap, p.smoothing * (mean - softmax.top));
  write_statistics(p, p.sign * (gap - softmax.log_sum), softmax.entropy, softmax.log_sum_sq_probs, mean, is_top1);
  if (!p.gradient.data) return;
  const Gradient gradient{p, softmax, d_log_prob * p.sign * p.scale, d_entropy * p.scale};
  write_gradient(p, row, target, gradient);
  if (!refines) return;
  const auto write_again = [&](int index, float exact) {
    float z[1] = {exact}, du[1];
    gradient.of(z, target - index, du);
    store_float(p.gradient.data, row.target + index * p.gradient.class_stride, Dtype, du[0]);
  };
  if (static_cast<uint32_t>(target) / Row<Dtype>::N % blockDim.x == threadIdx.x) write_again(target, logit);
  if (!has_heavy) return;
  sync_block();
  for (int i = threadIdx.x; i < refiner.count(); i += blockDim.x) {
    write_again(refiner.shared.heavy[i].index, refiner.shared.heavy[i].exact);
  }
}

}  // namespace sennit::head
