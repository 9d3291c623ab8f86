// Running sums along a warp.
#pragma once

#include "tiles/lanes.cuh"

namespace sennit::ssd {

// Each lane holds N neighbours of a list. Replaces each by the sum up to and including it, and returns the total. No
// sum takes a bit from a later element.
template <class T, int N>
SENNIT_DEVICE T running_sums(T (&x)[N]) {
#pragma unroll
  for (int i = 1; i < N; ++i) x[i] += x[i - 1];
  const T before = sum_before_lane(x[N - 1]);
#pragma unroll
  for (int i = 0; i < N; ++i) x[i] += before;
  return shuffle(x[N - 1], 31);
}

}  // namespace sennit::ssd
