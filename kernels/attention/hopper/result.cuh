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

SENNIT_DEVICE uint16_t* row_start(const ResultRows& rows, int token, int head) {
  return rows.data + (int64_t(token) * rows.pitch + head * rows.size);
}

// Scales and rounds row r of each lane, and stores its first `columns` if it `is_wanted`.
template <Format F, int Blocks>
SENNIT_DEVICE void write_row(uint16_t* start, int columns, bool is_wanted, const Block (&x)[Blocks], int r,
                             float factor) {
  const int lane = lane_index(), end = is_wanted ? columns - lane % 4 * 8 : 0;
  auto* pieces = reinterpret_cast<Vector<uint32_t, 4>*>(start) + lane % 4;
#pragma unroll
  for (int b = 0; b < Blocks; b += 2) {
    Vector<uint32_t, 4> piece;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = &x[b + i / 2][i % 2 * 4 + 2 * r];
      piece.at[i] = pack_pair<F>(pair[0] * factor, pair[1] * factor);
    }
    transpose_quad(piece.at, lane);
    if (16 * b < end) pieces[2 * b] = piece;
  }
}

// The same for a row of an item.
template <Format F, int Blocks>
SENNIT_DEVICE void write_row(const ResultRows& result, const Work& work, int row, const Block (&x)[Blocks], int r,
                             float factor) {
  row += work.first_row;
  write_row<F>(row_start(result, work.first_token + row, work.kept_head), result.size, row >= 0, x, r, factor);
}

// And for a warp's 16 rows.
template <Format F, int Blocks>
SENNIT_DEVICE void write_result(const ResultRows& result, const Work& work, int row_block, const Block (&x)[Blocks],
                                const float (&factors)[2]) {
#pragma unroll
  for (int r = 0; r < 2; ++r) write_row<F>(result, work, 16 * row_block + row_of(2 * r), x, r, factors[r]);
}

}  // namespace sennit::attention::hopper
