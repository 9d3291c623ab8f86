// Exchanges inside a warp. All 32 lanes must make each call.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

constexpr uint32_t kAllLanes = 0xffffffffu;

// T is any type of 32 or 64 bits.
template <class T>
SENNIT_DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}
template <class T>
SENNIT_DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(kAllLanes, value, mask);
}
// The first `distance` lanes keep their own value.
template <class T>
SENNIT_DEVICE T shuffle_up(T value, int distance) {
  return __shfl_up_sync(kAllLanes, value, distance);
}

SENNIT_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(kAllLanes, vote); }

SENNIT_DEVICE void sync_warp() { __syncwarp(); }

}  // namespace sennit
