// The steps of the backward's loop that are not the channels' gradients.
#pragma once

#include "delta_rule/hopper/backward_channels.cuh"
#include "delta_rule/hopper/gate.cuh"
#include "primitives/barrier.cuh"
#include "tiles/product.cuh"

namespace sennit::delta_rule::hopper {

// Rounds W, and stores Ws: W decayed to the state that leaves the chunk, which has decayed by 2^shift.
template <bool Steep>
SENNIT_DEVICE void write_leaving(Fragment (&W)[4], uint32_t (&leave)[4][2], BackwardShared& shared, const Decay& decay,
                                 const int (&shift)[2], int stage, int warp) {
  const Factors<Steep> factors{decay};
  const TokenScalars& scalars = shared.scalars[stage].tokens;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    auto numbers = load_columns(scalars.k_norm, i);
    const auto b = load_columns(scalars.b, i);
    for (int c = 0; c < 4; ++c) numbers.at[c] *= b.at[c];
    Block w, down;
    Fragment Ws;
    load_scaled(w, shared.k[stage], i, warp, numbers);
#pragma unroll
    for (int e = 0; e < 8; ++e) down[e] = factors.down(i, e);
    pack_product(W[i], w, down);
    factors.leave(leave[i], i, shift);
    scale_rows(Ws, W[i], leave[i]);
    store_transposed(shared.Ws, i, warp, Ws);
  }
}

// Q and K alone, for a pass that wants only the state's gradient.
template <bool Steep>
SENNIT_DEVICE void round_rows(Fragment (&Q)[4], Fragment (&K)[4], const BackwardShared& shared, const Decay& decay,
                              float scale, int stage, int warp) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const TokenBlock x(shared.q[stage], shared.k[stage], shared.scalars[stage].tokens, scale, i, warp);
    Block up;
#pragma unroll
    for (int e = 0; e < 8; ++e) up[e] = Factors<Steep>{decay}.up(i, e);
    pack_product(Q[i], x.q, up);
    pack_product(K[i], x.k, up);
  }
}

// Starts dV^T = (dO^T P + Z^T Ws^T) T for this warpgroup's 64 values. X holds the bracket until the product ends.
SENNIT_DEVICE void start_value_gradient(Block (&dV)[4], Fragment (&X)[4], const BackwardShared& shared, int group) {
  begin_products();
  product<kAssign, 8>(dV, over_rows(shared.d_state[0].panels[group]), over_columns(shared.Ws));
  product<kAdd, 4>(dV, over_rows(shared.d_o.panels[group]), over_rows(shared.squares[0]));
  wgmma_commit();
  end_products(dV);
  pack_all(X, dV);
  begin_products(X);
  product<kAssign>(dV, X, over_rows(shared.squares[1]));
  wgmma_commit();
}

// Stores the warp's rows of dP = dO E^T (group 0) or dA = -dV E^T (group 1), below the diagonal, and dP's diagonal.
SENNIT_DEVICE void write_square(BackwardShared& shared, const Block (&square)[4], int group, int row_block) {
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    Fragment packed;
    pack(packed, square[j]);
#pragma unroll
    for (int p = 0; p < 4; ++p)
      packed[p] = (packed[p] ^ (group ? kSigns : 0)) & (j < row_block ? ~0u : lower_mask(p, 0));
    if (j <= row_block) store(shared.squares[group], row_block, j, packed);
    if (group == 0 && j == row_block && row_of(0) / 2 == lane_index() % 4) {
      const bool odd = row_of(0) % 2;
      shared.own[column_slot(16 * j + row_of(0))] = odd ? square[j][1] : square[j][0];
      shared.own[column_slot(16 * j + row_of(2))] = odd ? square[j][7] : square[j][6];
    }
  }
}

// Starts dS <- Z 2^shift + Qs dO - Ks dV. Q and K become Qs and Ks, and must live until the products end.
SENNIT_DEVICE void start_state_update(Block (&dS)[8], Fragment (&Q)[4], Fragment (&K)[4], const BackwardShared& shared,
                                      const Decay& decay, bool steep, const int (&shift)[2]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int lift = steep ? 0 : kLift;
    const uint32_t enter[2] = {power_pair(decay.start[i][0] - lift), power_pair(decay.start[i][1] - lift)};
    scale_rows(Q[i], Q[i], enter);
    scale_rows(K[i], K[i], enter);
  }
  scale_state(dS, power(shift[0]), power(shift[1]));
  begin_products(dS, Q, K);
  product<kAdd>(dS, Q, over_rows(shared.d_o));
  product<kSubtract>(dS, K, over_rows(shared.d_v));
  wgmma_commit();
}

// Puts dg in place of a bf16 g, or straight into global memory for an fp32 one.
SENNIT_DEVICE void write_gate_gradient(Tile& tile, const Block (&dg)[4], const ScanBackwardParams& p, const Walk& walk,
                                       int chunk, int warp) {
  if (p.inputs.gate.dtype == kFloat32) {
    float* first = reinterpret_cast<float*>(p.dg.data) + walk.row(p.inputs, chunk) * kHeadSize + 16 * warp;
    for_chunk([&](int i, int e) {
      if (token_of(i, e) < walk.tokens_in(chunk))
        first[token_of(i, e) * p.inputs.heads * kHeadSize + row_of(e)] = dg[i][e];
    });
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    Fragment packed;
    pack(packed, dg[i]);
    store_transposed(tile, i, warp, packed);
  }
}

// The L2 norm's backward takes out of d its part along x. A warp does 16 tokens, and the result replaces x.
SENNIT_DEVICE void project_gradient(Tile& tile, const Tile& gradient, const float* norms, bool normalize,
                                    int row_block) {
  Fragment x[8], d[8];
  load_rows(d, gradient, row_block);
  if (normalize) {
    float along[2];
    uint32_t weight[2];
#pragma unroll
    for (int column = 0; column < 8; ++column) load_right(x[column], tile, row_block, column);
    row_products(along, d, x);
    for (int r = 0; r < 2; ++r) {
      const float norm = norms[column_slot(16 * row_block + row_of(2 * r))];
      weight[r] = pack_bf16(-along[r] * norm * norm, -along[r] * norm * norm);
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) d[i / 4][i % 4] = fma_bf16(x[i / 4][i % 4], weight[i % 2], d[i / 4][i % 4]);
  }
#pragma unroll
  for (int column = 0; column < 8; ++column) store(tile, row_block, column, d[column]);
}

SENNIT_DEVICE void write_beta_gradient(const BackwardShared& shared, const ScanBackwardParams& p, int64_t index,
                                       int token, RawFloat beta) {
  float sum = 0.0f;
#pragma unroll
  for (int warp = 0; warp < 8; ++warp) sum += shared.d_b[warp][column_slot(token)];
  const float slope = activate_beta(beta.value(p.inputs.beta.dtype), p.inputs.beta_ceiling).slope;
  store_float(p.d_beta, index, p.d_beta_dtype, sum * slope);
}

}  // namespace sennit::delta_rule::hopper
