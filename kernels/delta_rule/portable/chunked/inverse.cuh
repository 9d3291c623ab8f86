// The steps to T = (I + A)^-1 for a strictly lower 64 x 64 A. Only inverses of diagonal blocks are ever merged: a power
// series in A would overflow when keys nearly repeat.
#pragma once

#include "tiles/tile.cuh"

namespace sennit::delta_rule::portable {

// (I - N)^-1 for one strictly lower block, from exact 2 x 2 inverses: T <- T + T C T, with C the corners that join
// them.
SENNIT_DEVICE void invert_block(Fragment& T, const Fragment& N) {
  const int apart = row_of(0) ^ column_of(0);
  const uint32_t identity = (lower_mask(0, 1) ^ lower_mask(0, 0)) & kOnes;
#pragma unroll
  for (int p = 0; p < 4; ++p) T[p] = (p == 0 || p == 3) && apart < 2 ? N[p] | identity : 0;
  Fragment N_transposed;
  transpose(N_transposed, N);
  Block sum;
  unpack(sum, T);
#pragma unroll
  for (int size = 2; size <= 8; size *= 2) {
    Fragment corners, T_transposed, left;
#pragma unroll
    for (int p = 0; p < 4; ++p) corners[p] = (p == 1 || p == 2 ? 8 : apart) / size == 1 ? N_transposed[p] : 0;
    transpose(T_transposed, T);
    Block partial;
    fill(partial, 0.0f);
    multiply(partial, T, corners);
    pack(left, partial);
    multiply(sum, left, T_transposed);
    pack(T, sum);
  }
}

// Block row I of T, leftwards from its diagonal block: T_IJ = the sum over K > J of T_IK (N_KJ T_JJ). The brackets do
// not wait for each other. They are found transposed, which is how multiply() takes them.
template <int I>
SENNIT_DEVICE void substitute(Fragment (&T)[4], const Panel& panel) {
#pragma unroll
  for (int j = I - 1; j >= 0; --j) {
    Block row, sum;
    Fragment diagonal, N, bracket;
    load_transposed(diagonal, panel, j, j);
    fill(row, 0.0f);
#pragma unroll
    for (int k = I; k > j; --k) {
      load_right(N, panel, k, j);
      fill(sum, 0.0f);
      multiply(sum, diagonal, N);
      pack(bracket, sum);
      multiply(row, T[k], bracket);
    }
    pack(T[j], row);
  }
}

}  // namespace sennit::delta_rule::portable
