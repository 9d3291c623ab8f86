// Reads a chunk of g. A warp owns 16 channels (rows) of its tokens (columns).
#pragma once

#include "delta_rule/chunks/gate.cuh"
#include "delta_rule/hopper/chunk.cuh"

namespace sennit::delta_rule::hopper {

SENNIT_DEVICE void load_gate(Block (&g)[4], const Tile& tile, const Recurrence& in, const Walk& walk, int chunk,
                             int warp) {
  if (in.g.dtype == kFloat32) {
    const float* first = static_cast<const float*>(in.g.data) + walk.offset(in.g, chunk) + 16 * warp + row_of(0);
    const int last = walk.tokens_in(chunk) - 1, column = column_of(0);
    for_chunk([&](int i, int e) {
      g[i][e] = first[min(column + token_offset(i, e), last) * in.g.token_stride + 8 * own_row(e)];
    });
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    Fragment packed;
    load_transposed(packed, tile, i, warp);
    unpack(g[i], packed);
  }
}

}  // namespace sennit::delta_rule::hopper
