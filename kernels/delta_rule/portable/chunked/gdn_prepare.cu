// Finds all that the gated delta rule's scans need and that no state enters, for all chunks at once:
//   P = (Q W^T) * L, on and below the diagonal      A = (K W^T) * L, below it      T = (I + A)^-1
// A block takes one key head and up to four of its value heads, which share q k^T and k k^T. A warp finds one head's
// gates, and then 16 rows of every head's squares.
#include "delta_rule/portable/chunked/gdn_gates.cuh"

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

SENNIT_DEVICE void write_factors(GdnFactors& to, GdnPrepareShared& shared, const Recurrence& in, ScalarGates& gates,
                                 int warp) {
  gates.accumulate(), gates.write(to, shared.norms, in);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int slot = column_slot(2 * lane_index()) + i;
    shared.level[warp][slot] = gates.level[i];
    shared.step[warp][slot] = gates.b[i].value * shared.norms[1][slot];
  }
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
  ScalarGates gates;
  gates.start(in, chunk, own_head);
  if (warp < heads) {
    gates.activate(in, chunk);
    report_steps(gates.b, p, chunk, own_head);
  }
  finish_copies();

  // The last row has the most blocks, so the blocks of an SM give it to different schedulers.
  const int i = (warp + blockIdx.x) % 4;
  Block queries[4], keys[4];
  find_scores(queries, shared, in, 0, in.scale, i);
  find_scores(keys, shared, in, 1, -1.0f, i);
  sync_block();
  if (warp < heads) write_factors(operands[warp].factors, shared, in, gates, warp);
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
