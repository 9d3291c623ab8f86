// bf16 matrices of 64 rows in shared memory, laid out as the copy engine and wgmma expect with a 128-byte swizzle.
#pragma once

#include "tiles/fragment.cuh"

namespace sennit {

// 64 x 64. A row is eight pieces of 16 bytes, and piece c of row r is stored at place c ^ (r % 8).
struct alignas(1024) Panel {
  Vector<uint32_t, 4> pieces[64][8];
};

// A panel's bytes in global memory, where they need no such alignment.
using PanelImage = uint8_t[sizeof(Panel)];

// 64 x 128.
struct Tile {
  Panel panels[2];
};

// The shared address of a piece. Pieces from 8 on lie in the next panel.
template <class Matrix>
SENNIT_DEVICE uint32_t piece_address(const Matrix& matrix, int row_block, int row, int piece) {
  const uint32_t inside = row * 128 + ((piece ^ row) & 7) * 16 + piece / 8 * sizeof(Panel);
  return shared_address(&matrix) + inside + row_block * 2048;
}

// What a lane names to move the 16 x 16 block at (row_block, column_block) as it is, and transposed.
template <class Matrix>
SENNIT_DEVICE uint32_t block_address(const Matrix& matrix, int row_block, int column_block) {
  return piece_address(matrix, row_block, lane_index() % 16, 2 * column_block + lane_index() / 16);
}
template <class Matrix>
SENNIT_DEVICE uint32_t transposed_address(const Matrix& matrix, int row_block, int column_block) {
  const int lane = lane_index();
  return piece_address(matrix, row_block, lane % 8 + lane / 16 * 8, 2 * column_block + lane / 8 % 2);
}

template <class Matrix>
SENNIT_DEVICE void load(Fragment& x, const Matrix& matrix, int row_block, int column_block) {
  load_matrices(x, block_address(matrix, row_block, column_block));
}
template <class Matrix>
SENNIT_DEVICE void load_transposed(Fragment& x, const Matrix& matrix, int row_block, int column_block) {
  load_matrices_transposed(x, transposed_address(matrix, row_block, column_block));
}
// The same two for the right operand of multiply(), which wants pairs 0 and 2 in neighbouring registers.
template <class Matrix>
SENNIT_DEVICE void load_right(Fragment& y, const Matrix& matrix, int row_block, int column_block) {
  Fragment m;
  load_matrices(m, transposed_address(matrix, row_block, column_block));
  y[0] = m[0], y[2] = m[1], y[1] = m[2], y[3] = m[3];
}
template <class Matrix>
SENNIT_DEVICE void load_right_transposed(Fragment& y, const Matrix& matrix, int row_block, int column_block) {
  Fragment m;
  load_matrices_transposed(m, block_address(matrix, row_block, column_block));
  y[0] = m[0], y[2] = m[1], y[1] = m[2], y[3] = m[3];
}

template <class Matrix>
SENNIT_DEVICE void store(Matrix& matrix, int row_block, int column_block, const Fragment& x) {
  store_matrices(block_address(matrix, row_block, column_block), x);
}
template <class Matrix>
SENNIT_DEVICE void store_transposed(Matrix& matrix, int row_block, int column_block, const Fragment& x) {
  store_matrices_transposed(transposed_address(matrix, row_block, column_block), x);
}

template <class Matrix>
SENNIT_DEVICE void load_rows(Fragment (&x)[4 * sizeof(Matrix) / sizeof(Panel)], const Matrix& matrix, int row_block) {
#pragma unroll
  for (int column = 0; column < int(4 * sizeof(Matrix) / sizeof(Panel)); ++column)
    load(x[column], matrix, row_block, column);
}

// Rounds a warp's 16 whole rows and stores them.
template <class Matrix>
SENNIT_DEVICE void store_rows(Matrix& matrix, int row_block, const Block (&x)[4 * sizeof(Matrix) / sizeof(Panel)]) {
#pragma unroll
  for (int column = 0; column < int(4 * sizeof(Matrix) / sizeof(Panel)); ++column) {
    Fragment packed;
    pack(packed, x[column]);
    store(matrix, row_block, column, packed);
  }
}

// Zeroes the rows from `first` to before `end`. Each of `threads` threads calls it with its own number.
SENNIT_DEVICE void clear_rows(Tile& tile, int first, int end, int thread, int threads) {
#pragma unroll 1
  for (int i = 16 * first + thread; i < 16 * end; i += threads) tile.panels[i / 8 % 2].pieces[i / 16][i % 8] = {};
}

// The same for a panel's rows from `first` on.
SENNIT_DEVICE void clear_last_rows(Panel& panel, int first, int thread, int threads) {
#pragma unroll 1
  for (int i = 8 * first + thread; i < 8 * 64; i += threads) panel.pieces[i / 8][i % 8] = {};
}

}  // namespace sennit
