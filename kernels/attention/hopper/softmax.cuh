// The running softmax of a lane's two rows.
//
// Weights are 2^(score * scale - shift), and any shift near the row's maximum will do. So only an item's first tile
// looks for the maximum. Later tiles try the old shift, and start again from their scores if their weights come out too
// large. A row with a huge shift needs a scale of its own, and gets it by always starting again. What one row does
// changes no bit of another.
#pragma once

#include "attention/hopper/mask.cuh"

namespace sennit::attention::hopper {

template <int Blocks>
SENNIT_DEVICE void cap(Block (&scores)[Blocks], float cap_scale) {
  if (__builtin_expect(cap_scale == 0.0f, 1)) return;
  for_elements<Blocks>([&](int b, int e) { scores[b][e] = fast_tanh(scores[b][e] * cap_scale); });
}

template <Format F, int Blocks>
struct Softmax {
  static constexpr float kLargestSum = 4096.0f;  // of a lane's weights in one tile; it leaves room in fp16
  static constexpr float kNoShift = -3e38f;      // any visible score overflows it
  using Scores = Block[Blocks];
  using Weights = Fragment[Blocks];

  float shifts[2];
  float sums[2];  // of this lane's columns

  static SENNIT_DEVICE float row_max(float x) {
    x = fmaxf(x, shuffle_xor(x, 1));
    return fmaxf(x, shuffle_xor(x, 2));
  }

  static SENNIT_DEVICE float top_score(const Scores& scores, int r) {
    float tops[2] = {scores[0][2 * r], scores[0][2 * r + 1]};
    for_elements<Blocks>([&](int b, int e) {
      if (own_row(e) == r && (b > 0 || e >= 4)) tops[e % 2] = fmaxf(tops[e % 2], scores[b][e]);
    });
    return row_max(fmaxf(tops[0], tops[1]));
  }

  SENNIT_DEVICE void weigh(Weights& weights, float (&tile_sums)[2], const Scores& scores,
                           const float (&scales)[2]) const {
#pragma unroll
    for (int i = 0; i < 4 * Blocks; ++i) {
      const float* pair = &scores[i / 4][i % 4 * 2];
      const int r = i % 2;
      const float low = fast_exp2(fmaf(pair[0], scales[r], -shifts[r]));
      const float high = fast_exp2(fmaf(pair[1], scales[r], -shifts[r]));
      tile_sums[r] = i < 2 ? low + high : tile_sums[r] + (low + high);
      weights[i / 4][i % 4] = pack_pair<F>(low, high);
    }
  }

  SENNIT_DEVICE bool has_own_scale(int r) const { return is_huge(shifts[r]) & (shifts[r] != kNoShift); }

  SENNIT_DEVICE void weigh_anew(Weights& weights, float (&tile_sums)[2], const Scores& scores, float scale) {
    weigh(weights, tile_sums, scores, {scale_at(shifts[0], scale), scale_at(shifts[1], scale)});
  }

  SENNIT_DEVICE void choose_shifts(const Scores& scores, float scale) {
#pragma unroll
    for (int r = 0; r < 2; ++r) shifts[r] = fmaxf(shift_for(top_score(scores, r), scale), kNoShift);
  }

  // The first tile, after choose_shifts().
  SENNIT_DEVICE void start(Weights& weights, const Scores& scores, float scale) {
    weigh_anew(weights, sums, scores, scale);
  }

  // A later tile. `output` holds the sums of all earlier ones.
  template <int OutputBlocks>
  SENNIT_DEVICE void add(Weights& weights, Block (&output)[OutputBlocks], const Scores& scores, float scale) {
    float tile_sums[2] = {};
    weigh(weights, tile_sums, scores, {scale, scale});
    // No register is spare to remember a huge row: with one more, ptxas stalls the exponentials, which costs 3%.
    if (ballot((fmaxf(tile_sums[0], tile_sums[1]) > kLargestSum) | has_own_scale(0) | has_own_scale(1))) {
      float factors[2];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float top = shift_for(top_score(scores, r), scale);
        const bool overflows = row_max(tile_sums[r]) > kLargestSum;
        const float shift = overflows | has_own_scale(r) ? fmaxf(top, shifts[r]) : shifts[r];
        factors[r] = fast_exp2(shifts[r] - shift);
        shifts[r] = shift;
        sums[r] *= factors[r];
      }
      for_elements<OutputBlocks>([&](int b, int e) { output[b][e] *= factors[own_row(e)]; });
      weigh_anew(weights, tile_sums, scores, scale);
    }
    sums[0] += tile_sums[0];
    sums[1] += tile_sums[1];
  }

  // Gives what the output must be multiplied by, and returns lse. A sink that is NaN spoils both.
  SENNIT_DEVICE float finish(int r, float& factor, float scale, float sink) const {
    const float sum = row_sum(sums[r]), lse = log_sum(shifts[r], sum, scale);
    factor = sum == 0.0f ? 0.0f : fast_reciprocal(sum);
    if (__builtin_expect(sink == -kInfinity, 1)) return sum == 0.0f ? kInfinity : lse;
    const float of_keys = sum == 0.0f ? -kInfinity : lse, lead = (sink - of_keys) * kLog2E;
    factor *= fast_reciprocal(1.0f + fast_exp2(lead));
    return fmaf(fast_log2(1.0f + fast_exp2(-fabsf(lead))), 0.693147181f, fmaxf(of_keys, sink));
  }
};

}  // namespace sennit::attention::hopper
