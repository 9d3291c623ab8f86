// Rows of the model's dtype in shared memory, and a warp's product of two such tiles. 16-bit values use the tensor
// cores. fp32 uses plain multiply-adds, and leaves its results in the same registers.
#pragma once

#include "decoder/common.cuh"

namespace sennit::decoder::latent {

// The width is a multiple of 32. Rows are 16 bytes further apart, so that 8 of them meet in no bank.
struct Rows {
  uint8_t* data;
  int width;
  int dtype;

  SENNIT_DEVICE int pitch() const { return width * element_bytes(dtype) + 16; }
  SENNIT_DEVICE uint8_t* at(int row, int column = 0) const {
    return data + row * pitch() + column * element_bytes(dtype);
  }
  SENNIT_DEVICE Rows from(int row) const { return {at(row), width, dtype}; }
};

// The row and the column of a lane's sum i, in a result of 16 x 8.
SENNIT_DEVICE int sum_row(int i) { return threadIdx.x % 32 / 4 + i / 2 * 8; }
SENNIT_DEVICE int sum_column(int i) { return threadIdx.x % 4 * 2 + i % 2; }

// sums += a b^T, for 16 rows of a and 8 of b.
SENNIT_DEVICE void add_product(float (&sums)[4], const Rows& a, const Rows& b) {
  if (a.dtype == kFloat32) {
#pragma unroll 1
    for (int column = 0; column < a.width; column += 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float x[4], y[4];
        read_floats(x, reinterpret_cast<const float*>(a.at(sum_row(i), column)));
        read_floats(y, reinterpret_cast<const float*>(b.at(sum_column(i), column)));
        sums[i] += dot(x, y);
      }
    }
    return;
  }
  const int lane = threadIdx.x % 32;
  const uint32_t left = shared_address(a.at(lane % 16, lane / 16 * 8)),
                 right = shared_address(b.at(lane % 8, lane / 8 * 8));
  float others[4] = {};
#pragma unroll 2
  for (int offset = 0; offset < 2 * a.width; offset += 64) {
    uint32_t x[2][4], y[4];
    load_matrices(x[0], left + offset);
    load_matrices(x[1], left + offset + 32);
    load_matrices(y, right + offset);
    mma_in(a.dtype, sums, x[0], y[0], y[1]);
    mma_in(a.dtype, others, x[1], y[2], y[3]);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += others[i];
}

}  // namespace sennit::decoder::latent
