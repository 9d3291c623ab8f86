// Finds all that KDA's scans need and that no state enters, for all chunks at once: Qs, Ks, Ws, and
//   P = Q W^T, on and below the diagonal      A = K W^T, below it      T = (I + A)^-1
// with the decay between their tokens, split as chunks/decay.cuh says. A block takes one value head. A warp first finds
// the operands in 16 channels, and then some blocks of the squares.
#include "delta_rule/chunks/operands.cuh"
#include "delta_rule/portable/chunked/kda_gate.cuh"
#include "delta_rule/portable/chunked/prepare.cuh"

namespace sennit::delta_rule::portable {

struct KdaPrepareShared {
  // q and k come in the first two. Then each block of Q, K and W takes its place, but with channels as rows.
  Tile operands[3];
  Panel square;  // -A
  SteepScores steep_scores[kChannelWarps];
  alignas(8) uint16_t between[6][kMostKeys];  // from a block of tokens to a later one, by column_slot()
  TokenFactors tokens;
  int steep[kChannelWarps];

  SENNIT_DEVICE uint16_t* factors(int i, int j) { return between[Triangle::index(i - 1, j)]; }
};
static_assert(sizeof(KdaPrepareShared) <= kKdaPrepareBytes);

// Of 16 rows of q or k.
SENNIT_DEVICE void find_norms(float* slots, const Tile& tile, const Recurrence& in, int block) {
  Fragment rows[8];
  float squares[2] = {};
  load_rows(rows, tile, block);
  row_products(squares, rows, rows);
  finish_norms(squares, slots, in, block);
}

// `fraction` is what G has at the chunk's end besides decay.start[4].
template <bool Steep>
SENNIT_DEVICE void write_operands(KdaOperands& to, KdaPrepareShared& shared, const Decay& decay,
                                  const float (&fraction)[2], const Recurrence& in, int warp) {
  const Factors<Steep> factors{decay};
  const int row = lane_index() % 4;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    TokenBlock x(shared.operands[0], shared.operands[1], shared.tokens, in.scale, i, warp);
    Block up, down;
#pragma unroll
    for (int e = 0; e < 8; ++e) up[e] = factors.up(i, e), down[e] = factors.down(i, e);
    Fragment rounded[3], scaled;
    pack_product(rounded[0], x.q, up), pack_product(rounded[1], x.k, up), pack_product(rounded[2], x.w, down);
    sync_warp();
#pragma unroll
    for (int n = 0; n < 3; ++n) store_pairs(shared.operands[n].panels[warp / 4], i, warp % 4, rounded[n]);

    const uint32_t enter[2] = {power_pair(factors.row_anchor(i, 0)), power_pair(factors.row_anchor(i, 1))};
    scale_rows(scaled, rounded[0], enter), store(to.reads.q.blocks[i][warp], scaled);
    scale_rows(scaled, rounded[1], enter), store(to.reads.k.blocks[i][warp], scaled);
    float leave[2];
    to_chunk_end(leave, factors, fraction, i);
#pragma unroll
    for (int e = 0; e < 8; ++e) down[e] *= leave[own_row(e)];
    pack_product(scaled, x.w, down), store(to.writes.w.blocks[i][warp], scaled);
#pragma unroll
    for (int j = 0; j < i; ++j) {
      uint32_t between[2];
      factors.between(between, i, j);
      if (row < 2) shared.factors(i, j)[row_slot(warp, row)] = row ? between[1] : between[0];
    }
    if constexpr (Steep) write_steep_scores(shared.steep_scores[warp], x, decay.log[i], i);
  }
}

// A block of Q W^T or K W^T, which is not yet masked.
SENNIT_DEVICE void find_scores(Block& sum, KdaPrepareShared& shared, const Dealt& at) {
  Fragment x, y;
  fill(sum, 0.0f);
#pragma unroll
  for (int c = 0; c < kChannelWarps; ++c) {
    if (at.i == at.j && shared.steep[c]) {
#pragma unroll
      for (int n = 0; n < 3; ++n) {
        const uint32_t pair = shared.steep_scores[c][at.keys][at.i][n][lane_index()];
        sum[2 * (n + n / 2)] += low_bf16(pair), sum[2 * (n + n / 2) + 1] += high_bf16(pair);
      }
      continue;
    }
    load_transposed(x, shared.operands[at.keys], at.i, c), load_right_transposed(y, shared.operands[2], at.j, c);
    if (at.j < at.i) scale_columns(y, reinterpret_cast<const uint32_t*>(shared.factors(at.i, at.j)), c);
    multiply(sum, x, y);
  }
}

SENNIT_KERNEL(kChannelThreads, 2) kda_portable_prepare(SENNIT_PARAMS(ChunkedPrepareParams) p) {
  KdaPrepareShared& shared = shared_memory<KdaPrepareShared>();
  const Recurrence& in = p.inputs;
  const int number = blockIdx.x / in.value_heads, head = blockIdx.x % in.value_heads, warp = warp_index() & 7;
  if (number >= total_chunks(in, p.table)) return;
  const Span chunk = chunk_span(in, p.table, number);
  KdaOperands& operands = static_cast<KdaOperands*>(p.operands)[record_index(in, chunk, head)];

  const RawGate g(in, chunk, head, warp);
  copy_tile<kChannelThreads>(shared.operands[0], in.q, chunk, head / in.group, in.key_size);
  copy_tile<kChannelThreads>(shared.operands[1], in.k, chunk, head / in.group, in.key_size);
  TokenPair beta;
  if (warp == 0) beta.fetch(in.beta, chunk.batch, chunk.start, tokens_in(chunk), head);
  const ChannelGate gate(in, head, warp, in.key_size);
  Decay decay;
  float fraction[2] = {};
  Activation b[2];
  g.convert(decay.log, in.g.dtype);
  gate.activate(decay.log, in, tokens_in(chunk));
  const bool steep = decay.accumulate(fraction) || p.always_steep;
  if (lane_index() == 0) shared.steep[warp] = steep;
  if (const int row = lane_index() % 4; row < 2) {
    operands.decay.across[row_slot(warp, row)] =
        fast_exp2(row ? decay.start[4][1] + fraction[1] : decay.start[4][0] + fraction[0]);
  }
  if (warp == 0) activate_steps(b, beta, in, chunk), record_steps(shared.tokens, b), report_steps(b, p, chunk, head);
  finish_copies();

  find_norms(warp < 4 ? shared.tokens.q_norm : shared.tokens.k_norm, shared.operands[warp / 4], in, warp % 4);
  sync_block();
  static_assert(sizeof(TokenFactors) == kChannelThreads * sizeof(float));
  reinterpret_cast<float*>(&operands.tokens)[thread_index()] = reinterpret_cast<float*>(&shared.tokens)[thread_index()];
  if (steep) {
    write_operands<true>(operands, shared, decay, fraction, in, warp);
  } else {
    write_operands<false>(operands, shared, decay, fraction, in, warp);
  }
  sync_block();

#pragma unroll 1
  for (int turn = 0; turn < Dealt::kTurns; ++turn) {
    const Dealt at(kChannelWarps - 1 - warp, turn);
    if (!at.exists()) break;
    Block sum;
    Fragment packed;
    find_scores(sum, shared, at);
#pragma unroll
    for (int e = 0; e < 8; ++e) sum[e] = lag(at.i, at.j, e) < at.keys ? 0.0f : at.keys ? -sum[e] : sum[e];
    pack(packed, sum);
    if (at.keys) {
      start_inverse(shared.square, at.i, at.j, packed);
    } else {
      store(operands.writes.squares.scores.at(at.i, at.j), packed);
    }
  }
  sync_block();
  if (warp < 4) finish_inverse(operands.writes.squares.inverse, shared.square, warp);
}

}  // namespace sennit::delta_rule::portable
