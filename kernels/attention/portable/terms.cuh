// ALiBi's bias, dropout's mask and the sink.
//
// The mask is never stored. Each query of each head, and each key, has a random odd tag of 32 bits, which depends on
// the seed and its sequence. A weight's random bits are the two halves of the product of its tags, xored. That takes
// two instructions, and is the same whichever side a block owns. The CPU route has a twin.
#pragma once

#include "attention/portable/work.cuh"
#include "tiles/elements.cuh"

namespace sennit::attention::portable {

// A step of a walk: its first visited token, and the head of the group if those are queries.
struct Visit {
  int first;
  int member;
};

// The token within its sequence, and the query head, of a lane's r-th row.
template <class T, bool OwnsKeys>
SENNIT_DEVICE QueryRow own_place(const PortableAttention& in, const Work& work, Visit visit, int r) {
  const uint32_t index = work.rows.first + T::lane_row(r), token = OwnsKeys ? index : index / in.group;
  return {int(token), work.head * in.group + (OwnsKeys ? visit.member : int(index - token * in.group))};
}

template <class T>
SENNIT_DEVICE bool has_slopes(const PortableAttention& in) {
  return T::kBiases && in.slopes;
}

template <class T, bool OwnsKeys>
SENNIT_DEVICE void bias_scores(typename T::Scores& scores, const PortableAttention& in, const Work& work, Visit visit) {
  if (!has_slopes<T>(in)) return;
  float slope[T::kLaneRows], distance[T::kLaneRows];
#pragma unroll
  for (int r = 0; r < T::kLaneRows; ++r) {
    const QueryRow place = own_place<T, OwnsKeys>(in, work, visit, r);
    slope[r] = in.slopes[int64_t{work.sequence} * in.slope_stride + place.head] * in.slope_scale;
    distance[r] = place.token - work.own.count + work.visited.count - visit.first - column_of(0);
  }
  for_elements(scores, [&](float& x, int r, int block, int e) {
    x = fmaf(slope[r], fabsf(distance[r] - (16 * block + e / 4 * 8 + e % 2)), x);
  });
}

SENNIT_DEVICE uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// Which of a lane's weights in one step are dropped.
template <class T, bool OwnsKeys>
struct Dropout {
  uint32_t dropped[T::kRowBlocks] = {};

  SENNIT_DEVICE Dropout(const PortableAttention& in, const Work& work, Visit visit) {
    if (!is_on(in)) return;
    uint64_t salt = load_index(in.seed.data, 0, in.seed.dtype) + (work.sequence + 1) * 0x9e3779b97f4a7c15ull;
    salt = (salt ^ salt >> 30) * 0xbf58476d1ce4e5b9ull;
    salt = (salt ^ salt >> 27) * 0x94d049bb133111ebull;
    salt ^= salt >> 31;
    const uint32_t of_keys = salt >> 32;
    uint32_t of_head, of_rows[T::kLaneRows];
#pragma unroll
    for (int r = 0; r < T::kLaneRows; ++r) {
      const QueryRow place = own_place<T, OwnsKeys>(in, work, visit, r);
      of_head = mix(uint32_t(salt) + place.head);
      of_rows[r] = mix((OwnsKeys ? of_keys : of_head) ^ place.token) | 1;
    }
#pragma unroll
    for (int i = 0; i < 8 * T::kStepBlocks; ++i) {
      const uint32_t of_column =
          mix((OwnsKeys ? of_head : of_keys) ^ (visit.first + i / 8 * 16 + column_of(i % 8))) | 1;
#pragma unroll
      for (int m = 0; m < T::kRowBlocks; ++m) {
        const uint64_t product = uint64_t{of_rows[2 * m + own_row(i % 8)]} * of_column;
        if ((uint32_t(product >> 32) ^ uint32_t(product)) < in.dropped_below) dropped[m] |= 1u << i;
      }
    }
  }

  static SENNIT_DEVICE bool is_on(const PortableAttention& in) { return T::kDrops && in.seed.data; }

  // Zeroes the dropped elements, and multiplies the others by `factor`.
  SENNIT_DEVICE void apply(typename T::Scores& x, const PortableAttention& in, float factor = 1.0f) const {
    if (!is_on(in)) return;
    for_elements(
        x, [&](float& x, int r, int block, int e) { x = dropped[r / 2] & 1u << (8 * block + e) ? 0.0f : x * factor; });
  }
};

// Adds a sink to a row's log-sum-exp, which is +inf without keys. Returns the share that the keys keep.
SENNIT_DEVICE float add_sink(float& lse, float sink) {
  if (sink * kLog2E == -kInfinity) return 1.0f;
  if (lse == kInfinity) return lse = sink, 0.0f;
  const float lesser = fast_exp(-fabsf(lse - sink)),
              share = (lse < sink ? lesser : 1.0f) * fast_reciprocal(1.0f + lesser);
  lse = fmaf(fast_log2(1.0f + lesser), kLn2, fmaxf(lse, sink));
  return share;
}

}  // namespace sennit::attention::portable
