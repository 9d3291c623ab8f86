// The gradients of q, k, b and the log decay, in a warp's 16 channels (rows) of a chunk's tokens (columns):
//   dQ = S dO^T enter + W dP^T      dK = -S dV^T enter + W dA^T      dW = Q dP + K dA      dWs = Z E^T leave
//   da_t = the sum over i >= t of (Q dQ + K dK - W dW)_i + the sum over j < t of (W dWs)_j + the state's own decay
// A pair of tokens adds to the first sum at one end and takes the same away at the other, so it must see the same
// rounded Q, K and W as the products did. dWs and the diagonal of dP stay out of that sum: under strong decay their
// rounding would drown da.
#pragma once

#include "delta_rule/hopper/backward_shared.cuh"
#include "delta_rule/hopper/operands.cuh"

namespace sennit::delta_rule::hopper {

// What a warp brings to this step.
struct ChannelTerms {
  Fragment W[4];
  Fragment dWs[4];
  float state_term[2];  // the gradient of the decay that the entering state undergoes
};

// One block's gradients of the scaled unit q, the unit k and b k, and its terms of the suffix sum.
struct BlockGradients {
  Block q, k, w, decay;

  SENNIT_DEVICE void add(const Fragment& Q, const Block& dQ, const Fragment& K, const Block& dK, const Fragment& W,
                         const Block& dW, const Block& up, const Block& down) {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      decay[e] += element(Q, e) * dQ[e] + element(K, e) * dK[e] - element(W, e) * dW[e];
      q[e] += dQ[e] * up[e];
      k[e] += dK[e] * up[e];
      w[e] += dW[e] * down[e];
    }
  }
};

// The pairs inside one block of a steep warp, level by level.
SENNIT_DEVICE void add_steep_pairs(BlockGradients& d, const TokenBlock& x, const Block& log, const Panel (&squares)[2],
                                   int block) {
#pragma unroll 1
  for (int level = 0; level < kLevels; ++level) {
    Block up, down, dQ, dK, dW;
    Fragment Q, K, W;
    level_factors(up, down, log, level);
    pack_product(Q, x.q, up);
    pack_product(K, x.k, up);
    pack_product(W, x.w, down);
    fill(dW, 0.0f);
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      Fragment pairs, transposed;
      load_right(pairs, squares[which], block, block);
#pragma unroll
      for (int p = 0; p < 4; ++p) pairs[p] = level_of(p) == level ? pairs[p] : 0;
      transpose(transposed, pairs);
      fill(which ? dK : dQ, 0.0f);
      multiply(which ? dK : dQ, W, pairs);
      multiply(dW, which ? K : Q, transposed);
    }
    d.add(Q, dQ, K, dK, W, dW, up, down);
  }
}

// Adds to block i's sums its pairs with earlier tokens (dQ, dK) and with later ones (dW).
template <bool Steep>
SENNIT_DEVICE void add_pairs(Block& dQ, Block& dK, Block& dW, const Fragment (&Q)[4], const Fragment (&K)[4],
                             const Fragment (&W)[4], const Factors<Steep>& factors, const Panel (&squares)[2], int i) {
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if (Steep && j == i) continue;
    uint32_t between[2];
    Fragment scaled, pairs;
    factors.between(between, max(i, j), min(i, j));
    const auto scale = [&](const Fragment& x) {
#pragma unroll
      for (int p = 0; p < 4; ++p) scaled[p] = i == j ? x[p] : multiply_bf16(x[p], between[p % 2]);
    };
    if (j <= i) {
      scale(W[j]);
      load_right(pairs, squares[0], i, j);
      multiply(dQ, scaled, pairs);
      load_right(pairs, squares[1], i, j);
      multiply(dK, scaled, pairs);
    }
    if (j >= i) {
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        scale(which ? K[j] : Q[j]);
        load_right_transposed(pairs, squares[which], j, i);
        multiply(dW, scaled, pairs);
      }
    }
  }
}

// What each block's da takes from the state and from the W dWs of earlier blocks. The four lanes of a row would all
// hold the same sums, so lane i of them keeps only those of block i.
SENNIT_DEVICE void sum_earlier_blocks(float (&before)[2], const ChannelTerms& terms) {
  float sum[4] = {terms.state_term[0], 0.0f, terms.state_term[1], 0.0f};
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    // Column 2 (l % 4) of the sum belongs to lane l, and lanes 4 c to 4 c + 3 give column c of the right operand.
    const uint32_t counted = lane_index() / 8 > i ? kOnes : 0;
    Fragment leaving;
    for (int p = 0; p < 4; ++p) leaving[p] = fma_bf16(terms.W[i][p], terms.dWs[i][p], 0);
    mma(sum, leaving, counted, counted);
  }
  before[0] = sum[0], before[1] = sum[2];
}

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
    const auto own = load_columns(shared.own, i);
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      d.q[e] = own.at[own_column(e)] * x.w[e];
      d.w[e] = own.at[own_column(e)] * x.q[e] + element(terms.dWs[i], e) * down[e];
      d.k[e] = d.decay[e] = -0.0f;  // the one zero that a compiler may drop from a sum
    }
    d.add(Q[i], dQ, K[i], dK, terms.W[i], dW, up, down);
    if constexpr (Steep) add_steep_pairs(d, x, decay.log[i], shared.squares, i);

    float d_b[4] = {-0.0f, -0.0f, -0.0f, -0.0f};
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      d_b[own_column(e)] += x.k[e] * d.w[e];
      d.k[e] += x.b.at[own_column(e)] * d.w[e];
    }
    store_scaled(shared.d_unit[0], i, warp, d.q, x.q_scale);
    store_scaled(shared.d_unit[1], i, warp, d.k, x.k_scale);
    const float share = column_sum(d_b);
    sync_warp();
    if (lane_index() % 8 < 4) parked[0].d_b[lane_index() % 4 * 4 + lane_index() / 8] = share;

    for (int r = 0; r < 2; ++r) {
      after[r] += running_sum<true>(d.decay, r, after[r] + shuffle(before[r], (lane_index() & ~3) + i));
    }
    Fragment leaving, earlier;
    for (int p = 0; p < 4; ++p) {
      leaving[p] = multiply_bf16(terms.W[i][p], terms.dWs[i][p]);
      earlier[p] = lower_mask(p, 0) & kOnes;
    }
    multiply(d.decay, leaving, earlier);
#pragma unroll
    for (int e = 0; e < 8; ++e) decay.log[i][e] = d.decay[e];
  }
}

}  // namespace sennit::delta_rule::hopper
