// How KDA's channel warps hand the powers of two of decay.cuh to the warps that own tokens.
#pragma once

#include "delta_rule/chunks/operands.cuh"
#include "delta_rule/hopper/params.cuh"

namespace sennit::delta_rule::hopper {

// A bf16 for each channel, placed by column_slot().
struct alignas(16) FactorTables {
  uint32_t enter[4][kHeadSize / 2];
  uint32_t between[10][kHeadSize / 2];

  static SENNIT_DEVICE int pair(int i, int j) { return i * (i + 1) / 2 + j; }
};

// The four lanes of a row know the same factors, so lane i of them writes those of block row i.
template <bool Steep>
SENNIT_DEVICE void write_factors(FactorTables& tables, const Factors<Steep>& factors, int warp) {
  const int i = lane_index() % 4;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int slot = column_slot(16 * warp + row_of(2 * r));
    int anchor = factors.row_anchor(0, r);
#pragma unroll
    for (int other = 1; other < 4; ++other) anchor = i == other ? factors.row_anchor(other, r) : anchor;
    reinterpret_cast<uint16_t*>(tables.enter[i])[slot] = power_pair(anchor);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t factor = Steep && i == j ? 0 : power_pair(anchor - factors.column_anchor(j, r));
      if (j <= i) reinterpret_cast<uint16_t*>(tables.between[FactorTables::pair(i, j)])[slot] = factor;
    }
  }
}

// Adds the steep warps' shares of a diagonal block of one square, in a fixed order.
template <class Scores>
SENNIT_DEVICE void add_steep_scores(Block& sum, const Scores (&scores)[8], const Vector<uint8_t, 8>& steep, int square,
                                    int block) {
  if (!reinterpret_cast<const uint64_t&>(steep)) return;
#pragma unroll 1
  for (int source = 0; source < 8; ++source) {
    if (!steep.at[source]) continue;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const uint32_t pair = scores[source][square][block][i][lane_index()];
      sum[2 * (i + i / 2)] += low_bf16(pair);
      sum[2 * (i + i / 2) + 1] += high_bf16(pair);
    }
  }
}

}  // namespace sennit::delta_rule::hopper
