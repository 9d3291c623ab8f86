// Running sums over a warp's lanes. No sum takes a bit from a lane that it does not cover.
#pragma once

#include "tiles/fragment.cuh"

namespace sennit {

// The sum of x over the lanes before this one, or over those after it.
template <bool After, class T>
SENNIT_DEVICE T sum_to_one_side(T x) {
  const int position = After ? ~lane_index() : lane_index();
  T sum = 0;
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) {
    const T other = shuffle_xor(x, bit);
    if (position & bit) sum += other;
    x += other;
  }
  return sum;
}

template <class T>
SENNIT_DEVICE T sum_before_lane(T x) {
  return sum_to_one_side<false>(x);
}
template <class T>
SENNIT_DEVICE T sum_after_lane(T x) {
  return sum_to_one_side<true>(x);
}

}  // namespace sennit
