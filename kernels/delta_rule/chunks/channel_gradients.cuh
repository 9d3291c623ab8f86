// The gradients of q, k, b and the log decay, in a warp's 16 channels (rows) of a chunk's tokens (columns):
//   dQ = S dO^T enter + W dP^T      dK = -S dV^T enter + W dA^T      dW = Q dP + K dA      dWs = Z E^T leave
//   da_t = the sum over i >= t of (Q dQ + K dK - W dW)_i + the sum over j < t of (W dWs)_j + the state's own decay
// A pair of tokens adds to the first sum at one end and takes the same away at the other, so it must see the same
// rounded Q, K and W as the products did. dWs and the diagonal of dP stay out of that sum: under strong decay their
// rounding would drown da.
#pragma once

#include "delta_rule/chunks/operands.cuh"

namespace sennit::delta_rule {

// What a warp brings to this step.
struct ChannelTerms {
  Fragment W[4];
  Fragment dWs[4];
  float state_term[2];  // the gradient of the decay that the entering state undergoes
};

// One block's gradients of the scaled unit q, the unit k and b k, and its terms of the suffix sum.
struct BlockGradients {
  Block q, k, w, decay;

  // Starts from the terms that stay out of the suffix sum. `own` is the diagonal of dP.
  SENNIT_DEVICE void start(const TokenBlock& x, const Vector<float, 4>& own, const Fragment& dWs, const Block& down) {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      q[e] = own.at[own_column(e)] * x.w[e];
      w[e] = own.at[own_column(e)] * x.q[e] + element(dWs, e) * down[e];
      k[e] = decay[e] = -0.0f;  // the one zero that a compiler may drop from a sum
    }
  }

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

  // Passes the gradient of b k on to k, and to the lane's shares of db in its four columns.
  SENNIT_DEVICE void split_w(float (&d_b)[4], const TokenBlock& x) {
    for (float& share : d_b) share = -0.0f;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      d_b[own_column(e)] += x.k[e] * w[e];
      k[e] += x.b.at[own_column(e)] * w[e];
    }
  }

  // Turns block i's terms into da. `after` runs on from the later blocks, and `before` is sum_earlier_blocks()'s.
  SENNIT_DEVICE void sum_decay(float (&after)[2], const float (&before)[2], const ChannelTerms& terms, int i) {
    for (int r = 0; r < 2; ++r) {
      after[r] += running_sum<true>(decay, r, after[r] + shuffle(before[r], (lane_index() & ~3) + i));
    }
    Fragment leaving, earlier;
    for (int p = 0; p < 4; ++p) {
      leaving[p] = multiply_bf16(terms.W[i][p], terms.dWs[i][p]);
      earlier[p] = lower_mask(p, 0) & kOnes;
    }
    multiply(decay, leaving, earlier);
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

}  // namespace sennit::delta_rule
