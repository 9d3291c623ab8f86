// One block of 16 tokens (columns) in a warp's 16 channels (rows), ready to be scaled by its decay.
#pragma once

#include "delta_rule/chunks/decay.cuh"
#include "delta_rule/chunks/scalars.cuh"
#include "tiles/tile.cuh"

namespace sennit::delta_rule {

// Reads a block of a [tokens, channels] tile and multiplies each token by its number.
SENNIT_DEVICE void load_scaled(Block& x, const Tile& tile, int block, int warp, const Vector<float, 4>& numbers) {
  Fragment raw;
  load_transposed(raw, tile, block, warp);
#pragma unroll
  for (int e = 0; e < 8; ++e) x[e] = element(raw, e) * numbers.at[own_column(e)];
}

struct TokenBlock {
  Vector<float, 4> q_scale, k_scale, b;
  Block q, k, w;  // the scaled unit q, the unit k, and b k

  // Without q.
  SENNIT_DEVICE TokenBlock(const Tile& k_tile, const TokenScalars& scalars, int block, int warp)
      : k_scale(load_columns(scalars.k_norm, block)), b(load_columns(scalars.b, block)) {
    load_keys(k_tile, block, warp);
  }

  SENNIT_DEVICE TokenBlock(const Tile& q_tile, const Tile& k_tile, const TokenScalars& scalars, float scale, int block,
                           int warp)
      : q_scale(load_columns(scalars.q_norm, block)),
        k_scale(load_columns(scalars.k_norm, block)),
        b(load_columns(scalars.b, block)) {
#pragma unroll
    for (int c = 0; c < 4; ++c) q_scale.at[c] *= scale;
    load_scaled(q, q_tile, block, warp, q_scale);
    load_keys(k_tile, block, warp);
  }

 private:
  SENNIT_DEVICE void load_keys(const Tile& k_tile, int block, int warp) {
    load_scaled(k, k_tile, block, warp, k_scale);
#pragma unroll
    for (int e = 0; e < 8; ++e) w[e] = k[e] * b.at[own_column(e)];
  }
};

// A steep warp's share of the diagonal blocks of P and of A, or of A alone: the three pairs that are not above the
// diagonal.
template <int Squares>
using SteepScoresOf = uint32_t[Squares][4][3][32];
using SteepScores = SteepScoresOf<2>;

template <int Squares>
SENNIT_DEVICE void write_steep_scores(SteepScoresOf<Squares>& scores, const TokenBlock& x, const Block& log,
                                      int block) {
#pragma unroll 1
  for (int level = 0; level < kLevels; ++level) {
    Block up, down;
    Fragment packed, W;
    level_factors(up, down, log, level);
    pack_product(packed, x.w, down);
    transpose(W, packed);
#pragma unroll
    for (int which = 0; which < Squares; ++which) {
      Fragment rows;
      Block sum;
      pack_product(packed, which == Squares - 1 ? x.k : x.q, up);
      transpose(rows, packed);
      fill(sum, 0.0f);
      multiply(sum, rows, W);
      pack(packed, sum);
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        if (level_of(i + i / 2) == level) scores[which][block][i][lane_index()] = packed[i + i / 2];
      }
    }
  }
}

}  // namespace sennit::delta_rule
