// A warp's 16 rows of the product of two squares.
#pragma once

#include "primitives/mma.cuh"
#include "ssd/squares/square.cuh"

namespace sennit::ssd {

// Where the index k that a product sums over lies in an operand: it picks the column, or the row.
enum Depth { kAcross, kDown };

template <Depth Left, Depth Right, bool Weighted, class T>
SENNIT_DEVICE void multiply_16_deep(Sums& sums, const T* left, const Square<T>& right, int k, const float* weights) {
  const int lane = square_lane();
  // The row and column that a lane names to get a block's four 8 x 8 matrices column by column, and row by row.
  const int by_columns = lane % 16 * kPitch<T> + lane / 16 * 8;
  const int by_rows = (lane % 8 + lane / 16 * 8) * kPitch<T> + lane / 8 % 2 * 8;
  uint32_t a[4], b[4];
  if (Left == kAcross) load_matrices(a, shared_address(left + by_columns + k));
  if (Left == kDown) load_matrices_transposed(a, shared_address(left + by_rows + k * kPitch<T>));
  if constexpr (Weighted) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float w[2];
      read_floats(w, weights + k + Sums::column(i / 2));
      a[i] = kDtypeOf<T> == kBFloat16 ? pack_bf16(low_bf16(a[i]) * w[0], high_bf16(a[i]) * w[1])
                                      : pack_fp16(low_fp16(a[i]) * w[0], high_fp16(a[i]) * w[1]);
    }
  }
#pragma unroll
  for (int group = 0; group < 8; group += 2) {
    if (Right == kAcross) load_matrices(b, shared_address(&right.at[8 * group][k] + by_rows));
    if (Right == kDown) load_matrices_transposed(b, shared_address(&right.at[k][8 * group] + by_columns));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (kDtypeOf<T> == kBFloat16) mma(sums.at[group + i][0], a, b[2 * i], b[2 * i + 1]);
      if (kDtypeOf<T> == kFloat16) mma_fp16(sums.at[group + i][0], a, b[2 * i], b[2 * i + 1]);
    }
  }
}

template <Depth Left, Depth Right, bool Weighted>
SENNIT_DEVICE void multiply_4_deep(Sums& sums, const float* left, const Square<float>& right, int k,
                                   const float* weights) {
  float a[2][4];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = Sums::row(half) % 16;
    if (Left == kAcross) read_floats(a[half], left + row * kPitch<float> + k);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (Left == kDown) a[half][i] = left[(k + i) * kPitch<float> + row];
      if (Weighted) a[half][i] *= weights[k + i];
    }
  }
#pragma unroll
  for (int group = 0; group < 8; ++group) {
    float across[2][4], down[4][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (Right == kAcross && i < 2) read_floats(across[i], &right.at[Sums::column(group) + i][k]);
      if (Right == kDown) read_floats(down[i], &right.at[k + i][Sums::column(group)]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float b = Right == kAcross ? across[j][i] : down[i][j];
        sums.at[group][0][j] += a[0][i] * b;
        sums.at[group][1][j] += a[1][i] * b;
      }
    }
  }
}

// sums[i][j] += left(i, k) right(j, k) for k from `begin`, a multiple of 16, to `end`, past which an operand is 0 or
// the square ends. `left` is the corner of the warp's own part. If Weighted, left(i, k) is first scaled by weights[k].
template <Depth Left, Depth Right, bool Weighted = false, class T>
SENNIT_DEVICE void multiply(Sums& sums, const T* left, const Square<T>& right, int begin, int end,
                            const float* weights = nullptr) {
  end = min(end, kSide);
  if constexpr (sizeof(T) == 2) {
#pragma unroll 1
    for (int k = begin; k < end; k += 16) multiply_16_deep<Left, Right, Weighted>(sums, left, right, k, weights);
  } else {
#pragma unroll 1
    for (int k = begin; k < end; k += 4) multiply_4_deep<Left, Right, Weighted>(sums, left, right, k, weights);
  }
}

}  // namespace sennit::ssd
