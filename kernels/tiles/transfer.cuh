// Moves tiles between shared memory and tensors of shape [batch, tokens, heads, 128], whose maps have a box of one
// panel.
#pragma once

#include "primitives/tma.cuh"
#include "tiles/tile.cuh"

namespace sennit {

// The first row of a tile in a tensor.
struct Place {
  int batch, token, head;
};

SENNIT_DEVICE void load_tile(Tile& tile, const TensorMap& map, Place at, Mbarrier& barrier) {
#pragma unroll
  for (int i = 0; i < 2; ++i)
    tma_load(shared_address(&tile.panels[i]), map, 64 * i, at.head, at.token, at.batch, barrier);
}

SENNIT_DEVICE void prefetch_tile(const TensorMap& map, Place at) {
#pragma unroll
  for (int i = 0; i < 2; ++i) tma_prefetch(map, 64 * i, at.head, at.token, at.batch);
}

SENNIT_DEVICE void store_tile(const TensorMap& map, Place at, const Tile& tile) {
#pragma unroll
  for (int i = 0; i < 2; ++i) tma_store(map, 64 * i, at.head, at.token, at.batch, shared_address(&tile.panels[i]));
}

// The copy engine cannot stop at the end of a packed sequence, so `threads` threads store a tile's first `rows` rows.
// `first` is where the first row goes, and `pitch` counts elements between rows.
SENNIT_DEVICE void store_first_rows(uint16_t* first, int pitch, const Tile& tile, int rows, int thread, int threads) {
#pragma unroll 1
  for (int i = thread; i < 16 * rows; i += threads) {
    const int row = i / 16, piece = i % 16;
    reinterpret_cast<Vector<uint32_t, 4>*>(first + int64_t(row) * pitch)[piece] =
        tile.panels[piece / 8].pieces[row][(piece ^ row) & 7];
  }
}

// The same for a panel, by one warp, and only for the first `columns` columns: a multiple of 8.
SENNIT_DEVICE void store_corner(uint16_t* first, int pitch, const Panel& panel, int rows, int columns) {
  const int piece = lane_index() % 8;
#pragma unroll 1
  for (int row = lane_index() / 8; row < rows && 8 * piece < columns; row += 4) {
    reinterpret_cast<Vector<uint32_t, 4>*>(first + int64_t(row) * pitch)[piece] = panel.pieces[row][(piece ^ row) & 7];
  }
}

// One arrival for the whole warp.
SENNIT_DEVICE void warp_arrive(Mbarrier& barrier) {
  sync_warp();
  mbarrier_arrive_for_warp(barrier, lane_index() == 0);
}

// The same, after what its lanes wrote has become visible to the copy engine and to wgmma.
SENNIT_DEVICE void warp_publish(Mbarrier& barrier) {
  fence_async_proxy();
  warp_arrive(barrier);
}

}  // namespace sennit
