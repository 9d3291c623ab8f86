// What the products share: a block's rows, the adapters' terms, and what becomes of a sum.
//
// Tokens are the rows of an mma, and a unit of eight of a weight's rows its columns. The order of the summed index is
// free, so a lane takes neighbouring elements of both operands as they lie.
#pragma once

#include "decoder/common.cuh"
#include "decoder/product/params.cuh"

namespace sennit::decoder {

// A gated tile has rows of the first sibling in its first half, and the same rows of the second in the other.
// With `Rows` of 0 their number is known at run time.
template <int Rows>
struct RowTile {
  int sibling = 0;
  int first_row;
  int rows;
  bool gated;

  SENNIT_DEVICE RowTile(const Product& p, int tile, int count = Rows) : rows(count), gated(p.finish == kFinishGated) {
    first_row = tile * (gated ? rows / 2 : rows);
    while (!gated && first_row >= p.siblings[sibling].rows) {
      first_row -= (p.siblings[sibling++].rows + rows - 1) / rows * rows;
    }
  }
  SENNIT_DEVICE int sibling_of(int slot) const { return gated ? slot >= rows / 2 : sibling; }
  SENNIT_DEVICE int row_of(int slot) const { return first_row + (gated && slot >= rows / 2 ? slot - rows / 2 : slot); }
};

// Adds 32 columns' products. A lane gives eight of them, for tokens l / 4 and l / 4 + 8 and for row l / 4.
SENNIT_DEVICE void multiply_pieces(float* sums, const Piece (&x)[2], const Piece& weight, int dtype) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    mma_in(dtype, sums, {x[0].at[i], x[1].at[i], x[0].at[i + 1], x[1].at[i + 1]}, weight.at[i], weight.at[i + 1]);
  }
}

template <int Rows>
SENNIT_DEVICE void prefetch_expanders(const Product& p, const RowTile<Rows>& tile) {
  for (int slot = threadIdx.x; slot < Rows; slot += blockDim.x) {
    const Sibling& s = p.siblings[tile.sibling_of(slot)];
    if (!s.expander.data || tile.row_of(slot) >= s.rows) continue;
    const int64_t at = int64_t{tile.row_of(slot)} * s.rank * element_bytes(s.expander.dtype);
    prefetch_line(static_cast<const uint8_t*>(s.expander.data) + at);
  }
}

// A warp adds scale B (A x) for 16 tokens and `Units` units of one sibling. It reads `Batch` parts at a time. With
// `ScalesB` it has the roundings of batch-invariant mode, and else less to do.
template <int Units, int Batch, bool ScalesB>
SENNIT_DEVICE void expand(float* sums, const Product& p, const Sibling& s, int first_token, int first_row, int dtype) {
  const int lane = threadIdx.x % 32, tokens = p.input.tokens;
  const float of_a = ScalesB ? 1.0f : s.scale, of_b = ScalesB ? s.scale : 1.0f;
#pragma unroll 1
  for (int first = 0; first < s.rank; first += 16) {
    const int rank = first + lane % 4 * 4;
    Run<4> weights[Units];
#pragma unroll
    for (int unit = 0; unit < Units; ++unit) {
      const int64_t row = first_row + unit * kUnitRows + lane / 4;
      if (row < s.rows && rank < s.rank) weights[unit].fetch(s.expander.data, row * s.rank + rank, s.expander.dtype);
    }
    float shrunk[2][4] = {};
#pragma unroll 1
    for (int part = 0; part < p.parts; part += Batch) {
      float terms[Batch][2][4] = {};
#pragma unroll
      for (int i = 0; i < 2 * Batch; ++i) {
        const int token = first_token + lane / 4 + i % 2 * 8, line = (part + i / 2) * tokens + token;
        if (part + i / 2 < p.parts && token < tokens && rank < s.rank) {
          read_floats(terms[i / 2][i % 2], p.shrunk + s.first_rank + rank + int64_t{line} * p.ranks);
        }
      }
#pragma unroll
      for (int i = 0; i < 8 * Batch; ++i) shrunk[i / 4 % 2][i % 4] += of_a * terms[i / 8][i / 4 % 2][i % 4];
    }
    uint32_t a[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = pack_pair(shrunk[i % 2][i / 2 * 2], shrunk[i % 2][i / 2 * 2 + 1], dtype);
#pragma unroll
    for (int unit = 0; unit < Units; ++unit) {
      float b[4];
      weights[unit].unpack(b, s.expander.dtype);
      mma_in(dtype, sums + 4 * unit, a, pack_pair(b[0] * of_b, b[1] * of_b, dtype),
             pack_pair(b[2] * of_b, b[3] * of_b, dtype));
    }
  }
}

// `other` is the second sibling's sum, or what `out` held. The roundings are those of separate operations.
SENNIT_DEVICE float finished(int finish, float sum, float other, int dtype) {
  if (finish == kFinishParts || finish == kFinishPlain) return sum;
  sum = rounded(sum, dtype);
  if (finish == kFinishAdded) return sum + other;
  if (finish == kFinishGated) return silu(sum).value * rounded(other, dtype);
  return sum < 0.0f ? 0.0f : sum * sum;
}

}  // namespace sennit::decoder
