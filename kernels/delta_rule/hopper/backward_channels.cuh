// A warp's gradients of q, k, b and the log decay in one chunk. chunks/channel_gradients.cuh has the formulas.
#pragma once

#include "delta_rule/chunks/channel_gradients.cuh"
#include "delta_rule/hopper/backward_shared.cuh"

namespace sennit::delta_rule::hopper {

// Registers run short while dP and dA are found, so G waits in the very bytes that the block's dq and dk will take.
SENNIT_DEVICE void park(BackwardShared& shared, const Block& log, int block, int warp) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float* x = log + 4 * half;
    store(shared.d_unit[half], block, warp, {float_bits(x[0]), float_bits(x[1]), float_bits(x[2]), float_bits(x[3])});
  }
}

SENNIT_DEVICE void unpark(Block& log, const BackwardShared& shared, int block, int warp) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Fragment bits;
    load(bits, shared.d_unit[half], block, warp);
    for (int p = 0; p < 4; ++p) log[4 * half + p] = bits_float(bits[p]);
  }
}

// Likewise S dO^T (0) or S dV^T (1), in the place of S.
SENNIT_DEVICE void park(BackwardShared& shared, const Fragment (&x)[4], int which, int warp) {
#pragma unroll
  for (int i = 0; i < 4; ++i) shared.parked[warp][i][which].lanes[lane_index()] = {x[i][0], x[i][1], x[i][2], x[i][3]};
}

// Scales each token by its number and stores the block in a [tokens, channels] tile.
SENNIT_DEVICE void store_scaled(Tile& tile, int block, int warp, const Block& x, const Vector<float, 4>& numbers) {
  Block factor;
  Fragment packed;
#pragma unroll
  for (int e = 0; e < 8; ++e) factor[e] = numbers.at[own_column(e)];
  pack_product(packed, x, factor);
  store_transposed(tile, block, warp, packed);
}

// Works from the last block to the first. Leaves d_unit and the shares of db in shared memory, da in place of
// decay.log, and Q and K as they were rounded.
template <bool Steep>
SENNIT_DEVICE void channel_gradients(Fragment (&Q)[4], Fragment (&K)[4], Decay& decay, ChannelTerms& terms,
                                     BackwardShared& shared, float scale, int stage, int warp) {
  const Factors<Steep> factors{decay};
  float before[2], after[2] = {0.0f, 0.0f};
  sum_earlier_blocks(before, terms);
#pragma unroll
  for (int i = 3; i >= 0; --i) {
    unpark(decay.log[i], shared, i, warp);
    const TokenBlock x(shared.q[stage], shared.k[stage], shared.scalars[stage].tokens, scale, i, warp);
    const uint32_t enter[2] = {power_pair(factors.row_anchor(i, 0)), power_pair(factors.row_anchor(i, 1))};
    Block up, down, dQ, dK, dW;
#pragma unroll
    for (int e = 0; e < 8; ++e) up[e] = factors.up(i, e), down[e] = factors.down(i, e), dW[e] = 0.0f;
    Parked(&parked)[2] = shared.parked[warp][i];
    Fragment scaled;
    const Vector<uint32_t, 4> from_state[2] = {parked[0].lanes[lane_index()], parked[1].lanes[lane_index()]};
    scale_rows(scaled, from_state[0].at, enter);
    unpack(dQ, scaled);
    scale_rows(scaled, from_state[1].at, {enter[0] ^ kSigns, enter[1] ^ kSigns});
    unpack(dK, scaled);
    pack_product(Q[i], x.q, up);
    pack_product(K[i], x.k, up);
    add_pairs(dQ, dK, dW, Q, K, terms.W, factors, shared.squares, i);

    BlockGradients d;
    d.start(x, load_columns(shared.own, i), terms.dWs[i], down);
    d.add(Q[i], dQ, K[i], dK, terms.W[i], dW, up, down);
    if constexpr (Steep) add_steep_pairs(d, x, decay.log[i], shared.squares, i);

    float d_b[4];
    d.split_w(d_b, x);
    store_scaled(shared.d_unit[0], i, warp, d.q, x.q_scale);
    store_scaled(shared.d_unit[1], i, warp, d.k, x.k_scale);
    const float share = column_sum(d_b);
    sync_warp();
    if (lane_index() % 8 < 4) parked[0].d_b[lane_index() % 4 * 4 + lane_index() / 8] = share;

    d.sum_decay(after, before, terms, i);
#pragma unroll
    for (int e = 0; e < 8; ++e) decay.log[i][e] = d.decay[e];
  }
}

}  // namespace sennit::delta_rule::hopper
