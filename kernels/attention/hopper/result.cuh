// Writes accumulators straight to global memory. That takes no shared memory, and can stop at any row.
#pragma once

#include "attention/hopper/strip.cuh"
#include "attention/hopper/work.cuh"

namespace sennit::attention::hopper {

// Transposes the 4 x 4 words of the four lanes that share a row.
SENNIT_DEVICE void transpose_quad(uint32_t (&words)[4], int lane) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int distance = 1 + i / 2, low = i % 2 * (3 - distance), high = low + distance;
    const bool upper = lane & distance;
    const uint32_t other = shuffle_xor(upper ? words[low] : words[high], distance);
    words[low] = upper ? other : words[low];
    words[high] = upper ? words[high] : other;
  }
}

// Scales, rounds and stores a warp's 16 rows, but for the first `skipped`. Row r starts at `first + r * pitch`.
template <Format F, int Blocks>
SENNIT_DEVICE void write_rows(uint16_t* first, int pitch, int skipped, const Block (&x)[Blocks],
                              const float (&factors)[2]) {
  const int lane = lane_index();
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = lane / 4 + 8 * r;
    auto* pieces = reinterpret_cast<Vector<uint32_t, 4>*>(first + row * pitch) + lane % 4;
#pragma unroll
    for (int b = 0; b < Blocks; b += 2) {
      Vector<uint32_t, 4> piece;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = &x[b + i / 2][i % 2 * 4 + 2 * r];
        piece.at[i] = pack_pair<F>(pair[0] * factors[r], pair[1] * factors[r]);
      }
      transpose_quad(piece.at, lane);
      if (row >= skipped) pieces[2 * b] = piece;
    }
  }
}

// The same for a warp's share of an item, in a dense result [tokens, heads, 16 * Blocks].
template <Format F, int Blocks>
SENNIT_DEVICE void write_result(uint16_t* result, int heads, const Work& work, int row_block, const Block (&x)[Blocks],
                                const float (&factors)[2]) {
  uint16_t* first = result + int64_t(work.result + 16 * row_block * heads) * (16 * Blocks);
  write_rows<F>(first, heads * 16 * Blocks, -work.first_row - 16 * row_block, x, factors);
}

}  // namespace sennit::attention::hopper
