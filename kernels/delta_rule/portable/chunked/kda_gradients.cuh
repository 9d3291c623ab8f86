// KDA's dq, dk, dg and dbeta, from the states that the two scans saved. No chunk waits for another. The gate and the
// operands are computed again, and chunks/channel_gradients.cuh has the formulas.
#pragma once

#include "delta_rule/chunks/channel_gradients.cuh"
#include "delta_rule/portable/chunked/gradients.cuh"
#include "delta_rule/portable/chunked/kda_gate.cuh"

namespace sennit::delta_rule::portable {

struct KdaGradientShared {
  Tile inputs[2];    // q and k
  Panel squares[2];  // dP and dA, below the diagonal
  StripRing<kChannelWarps> ring;
  TokenFactors tokens;
  TokenVector own;  // dP's diagonal
  WarpShares<kChannelWarps> d_b, along[2];
};
static_assert(sizeof(KdaGradientShared) <= kGradientBytes);

SENNIT_DEVICE void write_square(KdaGradientShared& shared, const Block& square, const Dealt& at) {
  Block masked;
  Fragment packed;
#pragma unroll
  for (int e = 0; e < 8; ++e) masked[e] = lag(at.i, at.j, e) <= 0 ? 0.0f : at.keys ? -square[e] : square[e];
  pack(packed, masked);
  store_pairs(shared.squares[at.keys], at.i, at.j, packed);
  if (at.keys || at.i != at.j) return;
  float own[2];
  diagonal(own, square);
  if (const int row = lane_index() % 4; row < 2) shared.own[row_slot(at.i, row)] = row ? own[1] : own[0];
}

// Works from the last block to the first. `rows` brings S dO^T and S dV^T, and leaves with dq and dk but for the norm's
// projection. terms.dWs brings Z E^T, and da takes the place of decay.log.
template <bool Steep>
SENNIT_DEVICE void find_gradients(Fragment (&rows)[2][4], ChannelTerms& terms, Decay& decay, const float (&fraction)[2],
                                  KdaGradientShared& shared, float scale, int warp) {
  const Factors<Steep> factors{decay};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const TokenBlock x(shared.inputs[0], shared.inputs[1], shared.tokens, scale, i, warp);
    Block down, written;
    float leave[2];
    to_chunk_end(leave, factors, fraction, i);
#pragma unroll
    for (int e = 0; e < 8; ++e) down[e] = factors.down(i, e), written[e] = element(terms.dWs[i], e) * leave[own_row(e)];
    pack_product(terms.W[i], x.w, down), pack(terms.dWs[i], written);
  }
  Fragment Q[4], K[4];
  float before[2], after[2] = {};
  sum_earlier_blocks(before, terms);
#pragma unroll
  for (int i = 3; i >= 0; --i) {
    const TokenBlock x(shared.inputs[0], shared.inputs[1], shared.tokens, scale, i, warp);
    const float enter[2] = {power(factors.row_anchor(i, 0)), power(factors.row_anchor(i, 1))};
    Block up, down, dQ, dK, dW = {};
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      up[e] = factors.up(i, e), down[e] = factors.down(i, e);
      dQ[e] = element(rows[0][i], e) * enter[own_row(e)], dK[e] = element(rows[1][i], e) * -enter[own_row(e)];
    }
    pack_product(Q[i], x.q, up), pack_product(K[i], x.k, up);
    add_pairs(dQ, dK, dW, Q, K, terms.W, factors, shared.squares, i);

    BlockGradients d;
    d.start(x, load_columns(shared.own, i), terms.dWs[i], down);
    d.add(Q[i], dQ, K[i], dK, terms.W[i], dW, up, down);
    if constexpr (Steep) add_steep_pairs(d, x, decay.log[i], shared.squares, i);
    float d_b[4];
    d.split_w(d_b, x);
    store_column_sums(shared.d_b.of[warp], i, d_b);
#pragma unroll
    for (int e = 0; e < 8; ++e) d.q[e] *= x.q_scale.at[own_column(e)], d.k[e] *= x.k_scale.at[own_column(e)];
    pack(rows[0][i], d.q), pack(rows[1][i], d.k);
    d.sum_decay(after, before, terms, i);
#pragma unroll
    for (int e = 0; e < 8; ++e) decay.log[i][e] = d.decay[e];
  }
}

// With grouped heads, each thread keeps its sums of dq and dk in global memory between them.
SENNIT_DEVICE void sum_group(Block (&d)[2][4], float* group_sums, int member, int group) {
  if (group == 1) return;
  float* own = group_sums + (int64_t(blockIdx.x) * 8 * kChannelThreads + thread_index()) * 8;
#pragma unroll
  for (int n = 0; n < 8; ++n, own += 8 * kChannelThreads) {
    Block earlier = {};
    if (member > 0) read_floats(earlier, own);
#pragma unroll
    for (int e = 0; e < 8; ++e) d[n / 4][n % 4][e] += earlier[e];
    if (member < group - 1) write_floats(own, d[n / 4][n % 4]);
  }
}

// A lane's first channel takes both of its channels' share of dA_log, which is summed over all of them.
SENNIT_DEVICE void store_gate_partials(float* partials, const GateSums& sums, int size, int warp) {
  const float biases[2] = {row_sum(sums.dt_bias[0]), row_sum(sums.dt_bias[1])}, a_log = row_sum(sums.a_log);
  const int row = lane_index() % 4, channel = 16 * warp + row_of(2 * row);
  if (row >= 2 || channel >= size) return;
  partials[channel] = row ? biases[1] : biases[0];
  partials[size + channel] = row ? 0.0f : a_log;
}

template <class Trail>
SENNIT_DEVICE void kda_gradients(const ChunkedGradientParams& p, const Span& chunk, int key_head, const Trail& trail) {
  KdaGradientShared& shared = shared_memory<KdaGradientShared>();
  const Recurrence& in = p.inputs;
  const int warp = warp_index() & 7;

#pragma unroll 1
  for (int member = 0; member < in.group; ++member) {
    const int head = key_head * in.group + member;
    const int64_t record = record_index(in, chunk, head);
    const RawGate raw(in, chunk, head, warp);
    StripFeed<kChannelWarps> feed(shared.ring, p, chunk, trail, head, 1);
    const ChannelGate gate(in, head, warp, in.key_size);
    Decay decay;
    float fraction[2] = {};
    raw.convert(decay.log, in.g.dtype);
    gate.activate(decay.log, in, tokens_in(chunk));
    const bool steep = decay.accumulate(fraction);

    ValueProducts<kChannelWarps> products;
    feed.sum_head(products, warp, [&] {
      copy_record<kChannelThreads>(shared.tokens, trail.template factors<TokenFactors>(head));
      if (member > 0) return;
      copy_tile<kChannelThreads>(shared.inputs[0], in.q, chunk, key_head, in.key_size);
      copy_tile<kChannelThreads>(shared.inputs[1], in.k, chunk, key_head, in.key_size);
    });
#pragma unroll
    for (int turn = 0; turn < Dealt::kTurns; ++turn) {
      if (const Dealt at(afresh(warp) & 7, turn); at.exists()) write_square(shared, products.squares[turn], at);
    }
    ChannelTerms terms;
    Fragment rows[2][4];
    pack_all(rows[0], products.read), pack_all(rows[1], products.recalled), pack_all(terms.dWs, products.written);
    diagonal(terms.state_term, products.through);
    for (int r = 0; r < 2; ++r) terms.state_term[r] *= fast_exp2(decay.start[4][r] + fraction[r]);
    finish_copies();

    if (steep) {
      find_gradients<true>(rows, terms, decay, fraction, shared, in.scale, warp);
    } else {
      find_gradients<false>(rows, terms, decay, fraction, shared, in.scale, warp);
    }
    const RawGate again(in, chunk, head, afresh(warp) & 7);
    sync_block();
    if (const int token = thread_index(), slot = column_slot(token); token < tokens_in(chunk)) {
      store_float(p.d_beta.data, dense_index(in, chunk.batch, chunk.start + token, in.value_heads, head),
                  p.d_beta.dtype, shared.d_b.total(slot) * shared.tokens.beta_slope[slot]);
    }
    sync_warp();

    Block d[2][4];
#pragma unroll
    for (int n = 0; n < 8; ++n) unpack(d[n / 4][n % 4], rows[n / 4][n % 4]);
    sum_group(d, p.group_sums, member, in.group);
    if (member == in.group - 1)
      store_key_gradients(d, shared.inputs, shared.along, shared.tokens, p, chunk, key_head, warp);

    Block g[4];
    GateSums sums = {};
    again.convert(g, in.g.dtype);
    gate.differentiate(decay.log, g, in, tokens_in(chunk), sums);
    store_gate(p.dg, decay.log, in, chunk, head, warp);
    if (p.gate_partials) store_gate_partials(p.gate_partials + 2 * record * in.key_size, sums, in.key_size, warp);
  }
}

}  // namespace sennit::delta_rule::portable
