// A warp's 16 rows of a 64 x 64 matrix of pairs of tokens, of which only the upper triangle counts.
#pragma once

#include "tiles/tile.cuh"

namespace sennit::delta_rule::hopper::gdn {

using Blocks = Block[4];

// What a lane needs of its place, found once. In a rolled loop, tile.cuh would work out each address from the start.
struct Strip {
  int warp;
  int first_lag;
  uint32_t own_offset, mirror_offset;
  int first_column;

  SENNIT_DEVICE explicit Strip(int warp) : warp(warp) {
    const int lane = lane_index();
    first_lag = afresh(16 * warp + row_of(0) - column_of(0));
    own_offset = afresh(2048 * warp + lane % 16 * 128 + (lane / 16 ^ lane % 8) * 16);
    mirror_offset = afresh((lane % 8 + lane / 16 * 8) * 128 + ((2 * warp + lane / 8 % 2) ^ lane % 8) * 16);
    first_column = afresh(lane % 4 * 4);
  }

  // How many tokens an element's row lies after its column.
  SENNIT_DEVICE int lag(int c, int e) const { return first_lag - 16 * c - (e / 4 * 8 + e % 2 - 8 * own_row(e)); }

  SENNIT_DEVICE Vector<float, 4> columns(const float* slots, int c) const {
    return *reinterpret_cast<const Vector<float, 4>*>(slots + 16 * c + first_column);
  }

  SENNIT_DEVICE void load(Fragment& x, const Panel& panel, int c) const {
    load_matrices(x, shared_address(&panel) + (own_offset ^ 32 * c));
  }
  SENNIT_DEVICE void store(Panel& panel, int c, const Block& x) const {
    Fragment packed;
    pack(packed, x);
    store_matrices(shared_address(&panel) + (own_offset ^ 32 * c), packed);
  }
  SENNIT_DEVICE void store_mirrored(Panel& panel, int c, const Block& x) const {
    Fragment packed;
    pack(packed, x);
    store_matrices_transposed(shared_address(&panel) + mirror_offset + 2048 * c, packed);
  }

  // Calls visit(c) for the blocks c and c + 1, from the right, and moves them to each square's last two places first.
  // That takes half the code of four blocks, and one block's loads hide behind the other's sums.
  template <class Visit, class... Squares>
  SENNIT_DEVICE void for_pairs(Visit visit, Squares&... squares) const {
#pragma unroll 1
    for (int c = 2;; c = 0) {
      visit(c);
      if (c <= warp) break;
#pragma unroll
      for (int i = 0; i < 16; ++i) ((squares[2 + i / 8][i % 8] = squares[i / 8][i % 8]), ...);
    }
  }
};

}  // namespace sennit::delta_rule::hopper::gdn
