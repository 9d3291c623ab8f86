// Running sums along a warp.
#pragma once

#include "primitives/warp.cuh"

namespace sennit::ssd {

// Each lane holds N neighbours of a list. Replaces each by the sum up to and including it, and returns the total. No
// sum takes a bit from a later element.
template <class T, int N>
SENNIT_DEVICE T running_sums(T (&x)[N]) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 1; i < N; ++i) x[i] += x[i - 1];
  T through = x[N - 1];
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T earlier = shuffle_up(through, distance);
    if (lane >= distance) through += earlier;
  }
  const T before = shuffle_up(through, 1);
#pragma unroll
  for (int i = 0; i < N; ++i) x[i] += lane == 0 ? T{} : before;
  return shuffle(through, 31);
}

}  // namespace sennit::ssd
