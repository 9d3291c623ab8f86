// Masks over a warp's 16 rows of a 64 x 64 matrix. Bit 8 c + e stands for element e of block c.
#pragma once

#include "tiles/fragment.cuh"

namespace sennit::ssd::hopper {

// The elements on the diagonal, and those above it or else below it.
template <bool Upper>
SENNIT_DEVICE uint32_t triangle(int warp) {
  uint32_t diagonal = 0;
#pragma unroll
  for (int e = 0; e < 8; ++e) diagonal |= uint32_t(Upper ? column_of(e) >= row_of(e) : column_of(e) <= row_of(e)) << e;
  return Upper ? (diagonal | ~0xffu) << 8 * warp : ~((~diagonal) << 8 * warp);
}

// Selects, since what is dropped may be infinite.
SENNIT_DEVICE void keep_only(Block (&x)[4], uint32_t mask) {
#pragma unroll
  for (int i = 0; i < 32; ++i) x[i / 8][i % 8] = mask >> i & 1 ? x[i / 8][i % 8] : 0.0f;
}

}  // namespace sennit::ssd::hopper
