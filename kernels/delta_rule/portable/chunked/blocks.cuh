// Matrices that the chunked kernels keep as stored blocks.
#pragma once

#include "tiles/stored_block.cuh"
#include "tiles/tile.cuh"

namespace sennit::delta_rule::portable {

// The blocks of a 64 x 64 matrix on and below its diagonal, row by row.
struct Triangle {
  StoredBlock blocks[10];

  static SENNIT_DEVICE int index(int i, int j) { return i * (i + 1) / 2 + j; }
  SENNIT_DEVICE StoredBlock& at(int i, int j) { return blocks[index(i, j)]; }
  SENNIT_DEVICE const StoredBlock& at(int i, int j) const { return blocks[index(i, j)]; }
};

// A chunk of q or k with so many blocks of 16 channels.
template <int Blocks>
struct KeyTiles {
  Tile tiles[Blocks / 8];
};

// A matrix of tokens by 128 channels, from warps that hold it with channels as rows.
struct TurnedTile {
  StoredBlock blocks[4][8];
};

using sennit::load_right, sennit::load_right_transposed;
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
