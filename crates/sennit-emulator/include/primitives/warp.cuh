// Host twin of kernels/primitives/warp.cuh.
#pragma once

#include "primitives/base.cuh"

namespace emulator {

uint64_t shuffle(const char* name, uint64_t bits, int lane);
int lane();

template <class T>
SENNIT_DEVICE T shuffle_value(const char* name, T value, int lane) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  if constexpr (sizeof(T) == 4) {
    return __builtin_bit_cast(T, uint32_t(shuffle(name, __builtin_bit_cast(uint32_t, value), lane)));
  } else {
    return __builtin_bit_cast(T, shuffle(name, __builtin_bit_cast(uint64_t, value), lane));
  }
}

}  // namespace emulator

namespace sennit {

constexpr uint32_t kAllLanes = 0xffffffffu;

template <class T>
SENNIT_DEVICE T shuffle(T value, int lane) {
  return emulator::shuffle_value("shuffle", value, lane & 31);
}
template <class T>
SENNIT_DEVICE T shuffle_xor(T value, int mask) {
  return emulator::shuffle_value("shuffle_xor", value, emulator::lane() ^ (mask & 31));
}
template <class T>
SENNIT_DEVICE T shuffle_up(T value, int distance) {
  const int lane = emulator::lane(), source = lane - (distance & 31);
  return emulator::shuffle_value("shuffle_up", value, source < 0 ? lane : source);
}

uint32_t ballot(bool vote);
void sync_warp();

}  // namespace sennit
