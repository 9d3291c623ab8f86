// Stores fragments without stmatrix, which needs sm_90.
#pragma once

#include "tiles/tile.cuh"

namespace sennit::delta_rule::portable {

// A fragment as its four 8 x 8 matrices. A warp writes one to either memory in whole lines, and once it is in shared
// memory ldmatrix reads it either way round.
struct alignas(16) StoredBlock {
  uint32_t pairs[4][32];

  // What a lane names to get the matrices in their order, and with the middle two exchanged.
  SENNIT_DEVICE uint32_t straight() const { return shared_address(this) + 16 * lane_index(); }
  SENNIT_DEVICE uint32_t crossed() const {
    const int lane = lane_index();
    return shared_address(this) + 16 * (lane % 8 + lane / 16 * 8 + lane / 8 % 2 * 16);
  }
};

SENNIT_DEVICE void store(StoredBlock& block, const Fragment& x) {
#pragma unroll
  for (int p = 0; p < 4; ++p) block.pairs[p][lane_index()] = x[p];
}

template <int Blocks>
SENNIT_DEVICE void store_all(StoredBlock (&blocks)[Blocks], const Fragment (&x)[Blocks]) {
#pragma unroll
  for (int i = 0; i < Blocks; ++i) store(blocks[i], x[i]);
}

// As for a tile.
SENNIT_DEVICE void load(Fragment& x, const StoredBlock& block) { load_matrices(x, block.straight()); }
SENNIT_DEVICE void load_transposed(Fragment& x, const StoredBlock& block) {
  load_matrices_transposed(x, block.crossed());
}
SENNIT_DEVICE void load_right(Fragment& y, const StoredBlock& block) {
  Fragment m;
  load_matrices(m, block.crossed());
  y[0] = m[0], y[2] = m[1], y[1] = m[2], y[3] = m[3];
}
SENNIT_DEVICE void load_right_transposed(Fragment& y, const StoredBlock& block) {
  Fragment m;
  load_matrices_transposed(m, block.straight());
  y[0] = m[0], y[2] = m[1], y[1] = m[2], y[3] = m[3];
}

// The blocks of a 64 x 64 matrix on and below its diagonal, row by row.
struct Triangle {
  StoredBlock blocks[10];

  static SENNIT_DEVICE int index(int i, int j) { return i * (i + 1) / 2 + j; }
  SENNIT_DEVICE StoredBlock& at(int i, int j) { return blocks[index(i, j)]; }
  SENNIT_DEVICE const StoredBlock& at(int i, int j) const { return blocks[index(i, j)]; }
};

// A 64 x 128 matrix of tokens by channels, from warps that hold it with channels as rows.
struct TurnedTile {
  StoredBlock blocks[4][8];
};

SENNIT_DEVICE void load_right(Fragment& y, const TurnedTile& tile, int row_block, int column_block) {
  load_right_transposed(y, tile.blocks[row_block][column_block]);
}
SENNIT_DEVICE void load_right_transposed(Fragment& y, const TurnedTile& tile, int row_block, int column_block) {
  load_right(y, tile.blocks[row_block][column_block]);
}

// What store() does for a panel on sm_90.
SENNIT_DEVICE void store_pairs(Panel& panel, int row_block, int column_block, const Fragment& x) {
  const int row = row_of(0);
#pragma unroll
  for (int p = 0; p < 4; ++p) {
    panel.pieces[16 * row_block + 8 * (p % 2) + row][(2 * column_block + p / 2) ^ row].at[lane_index() % 4] = x[p];
  }
}

}  // namespace sennit::delta_rule::portable
