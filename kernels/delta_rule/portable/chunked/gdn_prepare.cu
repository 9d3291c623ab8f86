// Finds all that the gated delta rule's scans need and that no state enters, for all chunks at once:
//   P = (Q W^T) * L, on and below the diagonal      A = (K W^T) * L, below it      T = (I + A)^-1
// A block takes one key head and up to four of its value heads, which share q k^T and k k^T. A warp finds one head's
// gates, and then 16 rows of every head's squares.
#include "delta_rule/portable/chunked/prepare.cuh"
#include "tiles/lanes.cuh"

namespace sennit::delta_rule::portable {

struct GdnPrepareShared {
  Tile inputs[2];  // q and k, and then each head's -A in one of their four panels
  TokenVector norms[2], level[kGdnPrepareHeads], step[kGdnPrepareHeads];

  SENNIT_DEVICE Panel& square(int head) { return inputs[head / 2].panels[head % 2]; }
};
static_assert(sizeof(GdnPrepareShared) <= kGdnPrepareBytes && kGdnPrepareHeads == kGdnPrepareThreads / 32);

// Block row i of q k^T or of k k^T, each row times its norm's factor and `scale`.
SENNIT_DEVICE void find_scores(Block (&scores)[4], GdnPrepareShared& shared, const Recurrence& in, int keys,
                               float scale, int i) {
  Fragment rows[8], y;
  float norms[2];
  load_with_norms(rows, norms, shared.norms[keys], shared.inputs[keys], in, i);
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    fill(scores[j], 0.0f);
    if (j > i) continue;
#pragma unroll
    for (int c = 0; c < 8; ++c) load_right(y, shared.inputs[1], j, c), multiply(scores[j], rows[c], y);
#pragma unroll
    for (int e = 0; e < 8; ++e) scores[j][e] *= scale * norms[own_row(e)];
  }
}

SENNIT_DEVICE void write_factors(GdnFactors& to, GdnPrepareShared& shared, const Recurrence& in, const Gate (&gates)[2],
                                 const float (&b)[2], int warp) {
  const float first = gates[0].log_decay * kLog2E, both = first + gates[1].log_decay * kLog2E;
  const float before = sum_before_lane(both), level[2] = {before + first, before + both}, last = shuffle(level[1], 31);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int slot = column_slot(2 * lane_index()) + i;
    const float q_norm = shared.norms[0][slot], k_norm = shared.norms[1][slot], from_start = fast_exp2(level[i]);
    shared.level[warp][slot] = to.level[slot] = level[i];
    shared.step[warp][slot] = b[i] * k_norm;
    to.rows.q_read[slot] = from_start * q_norm * in.scale;
    to.rows.k_read[slot] = from_start * k_norm;
    to.rows.write[slot] = fast_exp2(last - level[i]) * b[i] * k_norm;
    to.tokens.q_norm[slot] = q_norm, to.tokens.k_norm[slot] = k_norm;
    to.gate_slope[slot] = gates[i].slope, to.a_log_slope[slot] = gates[i].a_log_slope;
  }
  if (lane_index() == 0) to.rows.decay = fast_exp2(last);
}

// Stores block row i of a head's P, and starts its inverse.
SENNIT_DEVICE void weigh_scores(Triangle& scores, GdnPrepareShared& shared, const Block (&queries)[4],
                                const Block (&keys)[4], int head, int i) {
  const float rows[2] = {shared.level[head][row_slot(i, 0)], shared.level[head][row_slot(i, 1)]};
  Fragment P, N = {};
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if (j > i) continue;
    const auto levels = load_columns(shared.level[head], j), steps = load_columns(shared.step[head], j);
    Block read, recalled;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const float weight = fast_exp2(rows[own_row(e)] - levels.at[own_column(e)]) * steps.at[own_column(e)];
      read[e] = lag(i, j, e) >= 0 ? queries[j][e] * weight : 0.0f;
      recalled[e] = lag(i, j, e) > 0 ? keys[j][e] * weight : 0.0f;
    }
    pack(P, read), pack(N, recalled);
    store(scores.at(i, j), P);
    if (j < i) start_inverse(shared.square(head), i, j, N);
  }
  start_inverse(shared.square(head), i, i, N);
}

SENNIT_KERNEL(kGdnPrepareThreads, 4) gdn_portable_prepare(SENNIT_PARAMS(ChunkedPrepareParams) p) {
  GdnPrepareShared& shared = shared_memory<GdnPrepareShared>();
  const Recurrence& in = p.inputs;
  const int number = blockIdx.x / in.key_heads, key_head = blockIdx.x % in.key_heads, warp = warp_index();
  if (number >= total_chunks(in, p.table)) return;
  const Span chunk = chunk_span(in, p.table, number);
  const int skipped = blockIdx.y * kGdnPrepareHeads, heads = min(in.group - skipped, kGdnPrepareHeads);
  const int first_head = key_head * in.group + skipped, own_head = first_head + min(warp, heads - 1);
  GdnOperands* operands = static_cast<GdnOperands*>(p.operands) + record_index(in, chunk, first_head);

  copy_tile<kGdnPrepareThreads>(shared.inputs[0], in.q, chunk, key_head, in.key_size);
  copy_tile<kGdnPrepareThreads>(shared.inputs[1], in.k, chunk, key_head, in.key_size);
  TokenPair g, beta;
  g.fetch(in.g, chunk.batch, chunk.start, tokens_in(chunk), own_head);
  beta.fetch(in.beta, chunk.batch, chunk.start, tokens_in(chunk), own_head);
  Gate gates[2] = {};
  float b[2] = {};
  if (warp < heads) {
    const float rate = fast_exp(load_or_zero(in.a_log, own_head)), bias = load_or_zero(in.dt_bias, own_head);
    activate_gates(gates, in, {g.raw[0].value(in.g.dtype), g.raw[1].value(in.g.dtype)}, {bias, bias}, rate);
    for (int i = 0; i < 2; ++i) gates[i] = 2 * lane_index() + i < tokens_in(chunk) ? gates[i] : Gate{};
    activate_steps(b, operands[warp].factors.tokens, beta, p, chunk, own_head);
  }
  finish_copies();

  // The last row has the most blocks, so the blocks of an SM give it to different schedulers.
  const int i = (warp + blockIdx.x) % 4;
  Block queries[4], keys[4];
  find_scores(queries, shared, in, 0, in.scale, i);
  find_scores(keys, shared, in, 1, -1.0f, i);
  sync_block();
  if (warp < heads) write_factors(operands[warp].factors, shared, in, gates, b, warp);
  sync_block();
#pragma unroll 1
  for (int head = 0; head < heads; ++head) weigh_scores(operands[head].squares.scores, shared, queries, keys, head, i);
  sync_block();
#pragma unroll 1
  for (int head = 0; head < heads; ++head) {
    finish_inverse(operands[head].squares.inverse, shared.square(head), (i + 3 * head) % 4);
  }
}

}  // namespace sennit::delta_rule::portable
