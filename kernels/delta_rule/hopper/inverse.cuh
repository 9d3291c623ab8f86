// T = (I + A)^-1 for a strictly lower 64 x 64 A. Only inverses of diagonal blocks are ever merged:
// a power series in A would overflow when keys nearly repeat.
#pragma once

#include "primitives/barrier.cuh"
#include "tiles/tile.cuh"

namespace sennit::delta_rule::hopper {

// The two 8 x 8 blocks on the diagonal of (I - N)^-1, where N is the warp's own block below its diagonal. A lane solves
// for its row in one of them. An mma would wait behind the other warps' wgmma at every step.
SENNIT_DEVICE void invert_halves(uint32_t& first, uint32_t& second, const Panel& panel, int warp) {
  const int row = row_of(0), half = lane_index() % 2, piece = 2 * warp + half;
  float x[8];
#pragma unroll
  for (int j = 0; j < 8; ++j) x[j] = j == row ? 1.0f : 0.0f;
#pragma unroll
  for (int m = 7; m > 0; --m) {
    const auto N = panel.pieces[8 * piece + m][piece ^ m];
#pragma unroll
    for (int j = m - 1; j >= 0; --j) x[j] = fmaf(x[m], element(N.at, j), x[j]);
  }
  const bool right = lane_index() & 2;
  const uint32_t even = right ? pack_bf16(x[4], x[5]) : pack_bf16(x[0], x[1]);
  const uint32_t odd = right ? pack_bf16(x[6], x[7]) : pack_bf16(x[2], x[3]);
  const uint32_t other = shuffle_xor(half ? even : odd, 1);
  first = half ? other : even, second = half ? odd : other;
}

// x y^T for 8 x 8 matrices.
SENNIT_DEVICE uint32_t multiply_small(uint32_t x, uint32_t y) {
  float sum[4] = {};
  mma(sum, {x, 0, 0, 0}, y, 0);
  return pack_bf16(sum[0], sum[1]);
}

// The whole block. Its lower left corner is T_22 N_21 T_11.
SENNIT_DEVICE void invert_block(Fragment& T, const Panel& panel, int warp) {
  Fragment N_transposed;
  load_transposed(N_transposed, panel, warp, warp);
  invert_halves(T[0], T[3], panel, warp);
  const uint32_t first_transposed = transpose_matrix(T[0]);
  T[1] = multiply_small(multiply_small(T[3], N_transposed[2]), first_transposed);
  T[2] = 0;
}

// Multiplies blocks left of the diagonal by the inverse of the one on it: M_IJ = T_II N_IJ.
template <int Count>
SENNIT_DEVICE void normalize_blocks(Panel& panel, const Fragment& own, int row, int first) {
  Fragment N[Count];
#pragma unroll
  for (int j = 0; j < Count; ++j) load_right_transposed(N[j], panel, row, first + j);
  Block M[Count] = {};
#pragma unroll
  for (int j = 0; j < Count; ++j) multiply(M[j], own, N[j]);
#pragma unroll
  for (int j = 0; j < Count; ++j) {
    pack(N[j], M[j]);
    store(panel, row, first + j, N[j]);
  }
}

// Block column J of T, down from its diagonal block: T_IJ = the sum over K < I of M_IK T_KJ. It is found transposed, so
// that each block is the left operand of the next products.
template <int J>
SENNIT_DEVICE void substitute(Panel& panel, int barrier) {
  Fragment T[4];
  Block sums[4] = {};
  load_transposed(T[J], panel, J, J);
#pragma unroll
  for (int k = J; k < 3; ++k) {
#pragma unroll
    for (int i = k + 1; i < 4; ++i) {
      Fragment M;
      load_right(M, panel, i, k);
      multiply(sums[i], T[k], M);
    }
    pack(T[k + 1], sums[k + 1]);
  }
  sync_named(barrier, 96);
#pragma unroll
  for (int i = J + 1; i < 4; ++i) store_transposed(panel, i, J, T[i]);
}

// With N = -A in `panel`, this first step reads and writes only one row of its blocks, up to the one on the diagonal.
// `Compact` takes them one at a time, in fewer registers and less code.
template <bool Compact = false>
SENNIT_DEVICE void invert_diagonal(Panel& panel, int row) {
  Fragment own;
  invert_block(own, panel, row);
  sync_warp();
  store(panel, row, row, own);
  if (Compact) {
#pragma unroll 1
    for (int j = 0; j < row; ++j) normalize_blocks<1>(panel, own, row, j);
  } else {
    if (row == 1) normalize_blocks<1>(panel, own, 1, 0);
    if (row == 2) normalize_blocks<2>(panel, own, 2, 0);
    if (row == 3) normalize_blocks<3>(panel, own, 3, 0);
  }
}

// Once all four rows have had that, three warps each finish a column of T. The last column needs nothing.
SENNIT_DEVICE void substitute_column(Panel& panel, int column, int barrier) {
  if (column == 0) substitute<0>(panel, barrier);
  if (column == 1) substitute<1>(panel, barrier);
  if (column == 2) substitute<2>(panel, barrier);
}

// Both steps by a warpgroup, with two named barriers. Warp 3 does not wait for the second.
SENNIT_DEVICE void invert(Panel& panel, int warp, int first_barrier, int second_barrier) {
  invert_diagonal(panel, warp);
  sync_named(first_barrier, 128);
  substitute_column(panel, warp, second_barrier);
}

}  // namespace sennit::delta_rule::hopper
