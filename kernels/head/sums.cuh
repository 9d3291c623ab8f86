// The sums over a row's scores z, which are taken in one pass relative to a running maximum m.
#pragma once

#include "head/params.cuh"
#include "primitives/barrier.cuh"
#include "primitives/warp.cuh"
#include "tiles/activations.cuh"

namespace sennit::head {

constexpr float kLowest = -3.40282347e38f;
constexpr float kNothing = -__builtin_inff();  // the score of a class that is left out

// A gap z - m that is finite, and whose exponential is still 0 if it was.
SENNIT_DEVICE float bounded(float gap) { return fmaxf(gap, -200.0f); }

SENNIT_DEVICE float natural_log(float x) { return fast_log2(x) * 0.693147181f; }

// With e = exp(z - m). The target is in `scores` alone, so that a probability near 1 leaves its complement exact.
struct Sums {
  float top = kLowest;       // m
  float before = kNothing;   // the largest score before the target
  float exponentials = 0.f;  // e
  float squares = 0.f;       // e^2
  float moments = 0.f;       // e (z - m)
  float scores = 0.f;        // z
  float product = 0.f;       // the terms of the target's logit, if that is computed again

  SENNIT_DEVICE void raise_top(float to) {
    const float gap = bounded(top - to), factor = fast_exp(gap);
    moments = fmaf(exponentials, gap, moments) * factor;
    exponentials *= factor, squares *= factor * factor, top = to;
  }

  template <int N>
  SENNIT_DEVICE void add(const float (&z)[N], float largest, bool all_sums) {
    raise_top(fmaxf(top, largest));
    float e[N];
#pragma unroll
    for (int i = 0; i < N; ++i) exponentials += e[i] = fast_exp(z[i] - top);
    if (!all_sums) return;
#pragma unroll
    for (int i = 0; i < N; ++i) squares = fmaf(e[i], e[i], squares), moments = fmaf(e[i], bounded(z[i] - top), moments);
  }

  SENNIT_DEVICE void merge_lanes() {
    float highest = top;
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) highest = fmaxf(highest, shuffle_xor(highest, bit));
    raise_top(highest);
#pragma unroll 1
    for (int bit = 1; bit < 32; bit *= 2) {
      before = fmaxf(before, shuffle_xor(before, bit));
      exponentials += shuffle_xor(exponentials, bit), squares += shuffle_xor(squares, bit);
      moments += shuffle_xor(moments, bit), scores += shuffle_xor(scores, bit);
      product += shuffle_xor(product, bit);
    }
  }

  // Every thread gets the same bits. `warps` is shared memory for 32.
  SENNIT_DEVICE void merge_block(Sums* warps) {
    const uint32_t lane = threadIdx.x % 32;
    merge_lanes();
    if (lane == 0) warps[threadIdx.x / 32] = *this;
    sync_block();
    *this = Sums{};
    if (lane < blockDim.x / 32) *this = warps[lane];
    merge_lanes();
  }
};

// A row's softmax: p = exp(z - top) share.
struct Softmax {
  float top, share, log_sum;
  float rest;  // 1 - p of the target
  float entropy, log_sum_sq_probs;

  SENNIT_DEVICE Softmax(Sums sums, float own) {
    sums.raise_top(top = fmaxf(sums.top, own));
    const float e = fast_exp(own - top), others = sums.exponentials;
    share = 1.0f / (others + e), rest = others * share;
    log_sum = own == top && others <= 1.0f ? log_one_plus(others) : natural_log(others + e);
    entropy = log_sum - fmaf(e, bounded(own - top), sums.moments) * share;
    log_sum_sq_probs = natural_log(fmaf(e, e, sums.squares)) - 2.0f * log_sum;
  }
};

}  // namespace sennit::head
