// Reads g or beta, which have one number for a token and any float dtype, a turn before it is used.
#pragma once

#include "tiles/runs.cuh"

namespace sennit::delta_rule::hopper {

// Like an Element, in one load where that takes three. Each width has a register of its own, because loads that share
// one wait for each other.
struct TokenNumber {
  uint32_t wide = 0, narrow = 0;

  static SENNIT_DEVICE int size(int dtype) { return dtype == kFloat64 ? 8 : dtype == kFloat32 ? 4 : 2; }
  static SENNIT_DEVICE const uint8_t* address(const TokenRows& x, int64_t index) {
    return static_cast<const uint8_t*>(x.data) + index * size(x.dtype);
  }

  // Unless it `exists`, the number stays as it was.
  SENNIT_DEVICE void fetch(const uint8_t* at, int dtype, bool exists) {
    if (exists && size(dtype) > 2) wide = *reinterpret_cast<const uint32_t*>(at + size(dtype) - 4);
    if (exists && size(dtype) != 4) narrow = *reinterpret_cast<const uint16_t*>(at + size(dtype) / 8 * 2);
  }

  SENNIT_DEVICE float value(int dtype) const {
    return size(dtype) == 2 ? Element{narrow}.value(dtype) : Element{wide >> 16, wide & 0xffff, narrow}.value(dtype);
  }
};

}  // namespace sennit::delta_rule::hopper
