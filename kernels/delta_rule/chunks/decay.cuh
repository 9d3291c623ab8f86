// Splits the decay between two tokens, 2^(G_i - G_j), into factors that cannot overflow. G is the running sum of the
// log decay in bits. Each block of 16 tokens has two whole-numbered anchors for each channel, r and c:
//   Q = q 2^(G - r)      K = k 2^(G - r)      W = b k 2^(c - G)      between blocks I and J: 2^(r_I - c_J)
// Q, K and W are rounded once, and whatever else scales them is an exact power of two. The gate's gradient needs that:
// it is a sum in which most terms cancel.
//
// Usually r = c = 58 bits below the block's start, which covers any block whose log decays are all -5 or more. If a
// block falls further, the warp's channels are *steep* for this chunk: r and c move to the block's start and end, and
// the pairs inside a block are split once more, into three levels with anchors of their own.
#pragma once

#include "tiles/fragment.cuh"

namespace sennit::delta_rule {

constexpr int kLift = 58;
constexpr int kLevels = 3;

// 2^n in both halves of a bf16 pair, and in fp32. Powers below the normal range are 0.
SENNIT_DEVICE uint32_t power_pair(int n) { return uint32_t(max(n + 127, 0)) * 0x00800080u; }
SENNIT_DEVICE float power(int n) { return bits_float(uint32_t(max(n + 127, 0)) << 23); }

// Takes the nearest whole number out of x and returns it. Adding 1.5 * 2^23 leaves that number in the low bits.
SENNIT_DEVICE int take_whole(float& x) {
  constexpr float kShift = 12582912.0f;
  const float shifted = x + kShift;
  x -= shifted - kShift;
  return int16_t(float_bits(shifted));
}

// A lane's two channels (rows) over a chunk's four blocks of tokens (columns).
struct Decay {
  Block log[4];     // the log decay at first; after accumulate(), G - r
  int start[5][2];  // G, rounded, before each block and at the end

  SENNIT_DEVICE int row_anchor(bool steep, int i, int r) const { return start[i][r] - (steep ? 0 : kLift); }
  SENNIT_DEVICE int column_anchor(bool steep, int i, int r) const {
    return steep ? start[i + 1][r] : start[i][r] - kLift;
  }

  // G starts from `fraction`, which is left as what rounding the end leaves over. Returns whether the warp is steep.
  SENNIT_DEVICE bool accumulate(float (&fraction)[2]) {
    float lowest = 0.0f;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      start[0][r] = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float total = running_sum<false>(log[i], r, fraction[r] + kLift);
        lowest = fminf(lowest, total);
        fraction[r] += total;
        start[i + 1][r] = start[i][r] + take_whole(fraction[r]);
      }
    }
    return ballot(lowest < -2.0f * kLift) != 0;
  }
};

// The factors that follow from a Decay, for a steep warp or a usual one.
template <bool Steep>
struct Factors {
  const Decay& decay;

  SENNIT_DEVICE int row_anchor(int i, int r) const { return decay.row_anchor(Steep, i, r); }
  SENNIT_DEVICE int column_anchor(int i, int r) const { return decay.column_anchor(Steep, i, r); }

  // What multiplies an element of Q or K, and of W.
  SENNIT_DEVICE float up(int i, int e) const { return fast_exp2(decay.log[i][e] - (Steep ? kLift : 0)); }
  SENNIT_DEVICE float down(int i, int e) const {
    if constexpr (!Steep) return fast_exp2(-decay.log[i][e]);
    return fast_exp2(float(column_anchor(i, own_row(e)) - row_anchor(i, own_row(e)) + kLift) - decay.log[i][e]);
  }

  // From block j to a later block i, and to a state that has decayed by 2^shift.
  SENNIT_DEVICE void between(uint32_t (&f)[2], int i, int j) const {
    for (int r = 0; r < 2; ++r) f[r] = power_pair(row_anchor(i, r) - column_anchor(j, r));
  }
  SENNIT_DEVICE void leave(uint32_t (&f)[2], int j, const int (&shift)[2]) const {
    for (int r = 0; r < 2; ++r) f[r] = power_pair(shift[r] - column_anchor(j, r));
  }
};

// The level that serves pair p of a steep block of token pairs: 0 inside the same 4 tokens, 1 inside the same 8,
// else 2.
SENNIT_DEVICE int level_of(int p) { return p == 1 || p == 2 ? 2 : (row_of(0) ^ column_of(0)) / 4; }

// The factors of Q and K, and of W, at one level. Four tokens span at most 130 bits, so level 0 anchors 65 bits below
// the first of them. The others anchor on the last token of their earlier half, and no factor exceeds 1.
SENNIT_DEVICE void level_factors(Block& up, Block& down, const Block& log, int level) {
  const int lane = lane_index(), owner = level == 0 ? lane & ~1 : (lane & ~3) + 2 * level - 1;
#pragma unroll
  for (int p = 0; p < 4; ++p) {
    const float anchor = shuffle(level == 0 ? log[2 * p] : level == 1 ? log[2 * p + 1] : log[p % 2 * 2 + 1], owner);
#pragma unroll
    for (int e = 2 * p; e < 2 * p + 2; ++e) {
      const float lift = level == 0 ? 65.0f : 0.0f, fall = fabsf(log[e] - anchor);
      up[e] = fast_exp2(lift - fall);
      down[e] = level == 0 ? fast_exp2(fall - lift) : up[e];
    }
  }
}

// Rounds x * factor.
SENNIT_DEVICE void pack_product(Fragment& packed, const Block& x, const Block& factor) {
#pragma unroll
  for (int p = 0; p < 4; ++p) packed[p] = pack_bf16(x[2 * p] * factor[2 * p], x[2 * p + 1] * factor[2 * p + 1]);
}

}  // namespace sennit::delta_rule
