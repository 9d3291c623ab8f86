// Moves KDA's g and dg, which have any of three dtypes, between global memory and a warp's 16 channels (rows).
#pragma once

#include "delta_rule/chunks/decay.cuh"
#include "delta_rule/chunks/gate.cuh"
#include "delta_rule/portable/chunked/rows.cuh"

namespace sennit::delta_rule::portable {

// Calls visit(block, element, place) for those of a lane's values that exist. `first` is the place of its first.
template <class T, class Visit>
SENNIT_DEVICE void for_gate_places(T* first, int64_t pitch, const Recurrence& in, const Span& chunk, int warp,
                                   Visit visit) {
  const int left = tokens_in(chunk) - column_of(0);
  const int lefts[2] = {16 * warp < in.key_size ? left : 0, 16 * warp + 8 < in.key_size ? left : 0};
#pragma unroll
  for (int n = 0; n < 8; ++n, first += 8 * pitch) {
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      if (8 * n + m % 2 < lefts[m / 2]) visit(n / 2, n % 2 * 4 + m, first[m % 2 * pitch + m / 2 * 8]);
    }
  }
}

// Fetching and converting are separate steps, so that other work can go between them. What does not exist is 0.
struct RawGate {
  uint32_t bits[4][8] = {};

  SENNIT_DEVICE RawGate(const Recurrence& in, const Span& chunk, int head, int warp) {
    const int64_t first = row_index(in.g, chunk.batch, chunk.start + column_of(0), head) + 16 * warp + row_of(0);
    const auto fetch = [&](auto* data) {
      for_gate_places(data + first, in.g.token_stride, in, chunk, warp, [&](int i, int e, auto x) { bits[i][e] = x; });
    };
    if (in.g.dtype == kFloat32) {
      fetch(static_cast<const uint32_t*>(in.g.data));
    } else {
      fetch(static_cast<const uint16_t*>(in.g.data));
    }
  }

  SENNIT_DEVICE void convert(Block (&g)[4], int dtype) const {
    if (dtype == kFloat16) return for_chunk([&](int i, int e) { g[i][e] = low_fp16(bits[i][e]); });
    const int shift = dtype == kFloat32 ? 0 : 16;
    for_chunk([&](int i, int e) { g[i][e] = bits_float(bits[i][e] << shift); });
  }
};

SENNIT_DEVICE void store_gate(const DenseArray& to, const Block (&dg)[4], const Recurrence& in, const Span& chunk,
                              int head, int warp) {
  if (to.dtype == kFloat32) {
    const int64_t row = dense_index(in, chunk.batch, chunk.start + column_of(0), in.value_heads, head);
    return for_gate_places(static_cast<float*>(to.data) + row * in.key_size + 16 * warp + row_of(0),
                           in.value_heads * in.key_size, in, chunk, warp,
                           [&](int i, int e, float& place) { place = dg[i][e]; });
  }
  Fragment packed[4];
  pack_all(packed, dg);
  if (to.dtype == kFloat16) {
#pragma unroll
    for (int n = 0; n < 16; ++n) packed[n / 4][n % 4] = pack_fp16(dg[n / 4][n % 4 * 2], dg[n / 4][n % 4 * 2 + 1]);
  }
  ResultStrip(to.data, in, chunk, in.value_heads, head, in.key_size, warp).store(packed);
}

// What takes block j of W to the chunk's end, where G is decay.start[4] plus `fraction`.
template <bool Steep>
SENNIT_DEVICE void to_chunk_end(float (&leave)[2], const Factors<Steep>& factors, const float (&fraction)[2], int j) {
#pragma unroll
  for (int r = 0; r < 2; ++r)
    leave[r] = fast_exp2(factors.decay.start[4][r] - factors.column_anchor(j, r) + fraction[r]);
}

}  // namespace sennit::delta_rule::portable
