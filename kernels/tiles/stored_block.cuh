// Stores fragments without stmatrix, which needs sm_90.
#pragma once

#include "tiles/fragment.cuh"

namespace sennit {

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

}  // namespace sennit
