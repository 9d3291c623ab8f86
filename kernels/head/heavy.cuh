// Rounding a logit of 16 to bf16 moves its probability by up to 6%. That matters only for the target and the few heavy
// classes, which each hold over 1 / kHeavyShare of what the target leaves. Given the head's operands, a warp computes
// each such logit again in fp32, or for the target the whole block does, and the row's sums and gradient take that one.
#pragma once

#include "head/row.cuh"
#include "primitives/atomic.cuh"
#include "primitives/vote.cuh"

namespace sennit::head {

constexpr int kMostHeavy = kHeavyShare + 2;  // with room for the rounding of the sums

// A thread's best piece. It has no heavy class elsewhere, unless its second best is heavy too.
struct Best {
  float first = kNothing, second = kNothing;
  int step = 0;

  SENNIT_DEVICE void add(float largest, int at) {
    second = fmaxf(second, fminf(first, largest));
    if (largest > first) first = largest, step = at;
  }
};

struct HeavyClass {
  int index;
  float rounded, exact;  // logits
};

struct RowShared {
  union {
    Sums warps[kLogitThreads / 32];
    HeavyClass heavy[kMostHeavy];  // in ascending order, so that their sums repeat
  };
  int count, found[kMostHeavy];
};
static_assert(sizeof(RowShared) <= kLogitSumBytes);

template <int Dtype>
struct Refiner {
  static constexpr int N = Row<Dtype>::N;
  const LogitParams& p;
  const Row<Dtype>& row;
  RowShared& shared;
  const int target;

  SENNIT_DEVICE const uint16_t* hidden() const {
    return static_cast<const uint16_t*>(p.hidden.data) + row.start(p.hidden);
  }
  SENNIT_DEVICE const uint16_t* weight(int index) const {
    return static_cast<const uint16_t*>(p.weight.data) + index * p.weight.row_stride;
  }
  SENNIT_DEVICE float score_of(float logit) const {
    float z[1] = {logit}, slope[1];
    score(p, z, slope);
    return z[0];
  }

  static SENNIT_DEVICE bool is_heavy(const Sums& sums, float z) {
    return fast_exp(z - sums.top) * kHeavyShare > sums.exponentials;
  }

  SENNIT_DEVICE void find(const Sums& sums, Best best) const {
    if (!is_heavy(sums, best.first)) return;
    const bool has_more = is_heavy(sums, best.second);
#pragma unroll 1
    for (int step = has_more ? 0 : best.step; step < (has_more ? row.steps() : best.step + 1); ++step) {
      float z[N], slope[N];
#pragma unroll
      for (int i = 0; i < N; ++i) z[i] = row.logit(min(row.first(step) + i, p.classes - 1));
      score(p, z, slope);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const int index = row.first(step) + i;
        if (index >= p.classes || index == target || !is_heavy(sums, z[i])) continue;
        if (const int place = atomic_add(&shared.count, 1); place < kMostHeavy) shared.found[place] = index;
      }
    }
  }

  // The share of a class's product that falls to one of so many threads. The layout changes no bit.
  SENNIT_DEVICE float share(int index, int thread, int threads) const {
    const uint16_t *x = hidden(), *w = weight(index);
    const int start = thread * N;
    float sum = 0.0f;
    if (p.in_pieces) {
#pragma unroll 4
      for (int c = start; c < p.width; c += threads * N) {
        Run<N> runs[2];
        runs[0].fetch(x, c, Dtype), runs[1].fetch(w, c, Dtype);
        float a[N], b[N];
        runs[0].unpack(a, Dtype), runs[1].unpack(b, Dtype);
#pragma unroll
        for (int i = 0; i < N; ++i) sum = fmaf(a[i], b[i], sum);
      }
    } else {
#pragma unroll 1
      for (int c = start; c < p.width; c += c % N == N - 1 ? (threads - 1) * N + 1 : 1) {
        sum =
            fmaf(load_float(x, c * p.hidden.class_stride, Dtype), load_float(w, c * p.weight.class_stride, Dtype), sum);
      }
    }
    return sum;
  }

  SENNIT_DEVICE float better(int index, float rounded, float product) const {
    const float exact = product + load_or_zero(p.bias, index);
    return fabsf(score_of(exact) - score_of(rounded)) <= kMostCorrection ? exact : rounded;
  }

  SENNIT_DEVICE int count() const { return min(shared.count, kMostHeavy); }

  // The whole block calls this with the row's sums. If any class is heavy it corrects them, and returns true.
  SENNIT_DEVICE bool refine(Sums& sums, Best best) const {
    const int lane = threadIdx.x % 32;
    find(sums, best);
    if (!any_in_block(is_heavy(sums, best.first))) return false;
#pragma unroll 1
    for (int i = threadIdx.x / 32; i < count(); i += blockDim.x / 32) {
      const int index = shared.found[i];
      const float rounded = row.logit(index), exact = better(index, rounded, sum_lanes<1, 32>(share(index, lane, 32)));
      int place = 0;
#pragma unroll 1
      for (int other = 0; other < count(); ++other) place += shared.found[other] < index;
      if (lane == 0) shared.heavy[place] = {index, rounded, exact};
    }
    sync_block();
    float exponentials = 0.0f, squares = 0.0f, moments = 0.0f;
#pragma unroll 1
    for (int i = lane; i < count(); i += 32) {
      const HeavyClass each = shared.heavy[i];
      const float gap = score_of(each.exact) - sums.top, old_gap = score_of(each.rounded) - sums.top;
      const float e = fast_exp(gap), old = fast_exp(old_gap);
      exponentials += e - old, squares += e * e - old * old, moments += e * gap - old * old_gap;
    }
    sums.exponentials += sum_lanes<1, 32>(exponentials);
    sums.squares += sum_lanes<1, 32>(squares), sums.moments += sum_lanes<1, 32>(moments);
    return true;
  }
};

}  // namespace sennit::head
