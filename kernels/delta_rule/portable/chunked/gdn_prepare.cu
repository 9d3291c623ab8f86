// Finds all that the gated delta rule's scans need and that no state enters, for all chunks at once:
//   P = (Q W^T) * L, on and below the diagonal      A = (K W^T) * L, below it      T = (I + A)^-1
// A block takes one key head and up to four of its value heads, which share q k^T and k k^T. A warp finds one head's
// gates, and then 16 rows of every head's squares.
#include "delta_rule/portable/chunked/gdn_gates.cuh"

namespace sennit::delta_rule::portable {

struct GdnPrepareShared {
  Tile inputs[2];  // q and k, and then each head's -A in one of their four panels
  TokenVector norms[2], level[kGdnPrepareHeads], step[kGdnPrepareHeads];
  ScalarGates gates[kGdnPrepareHeads][32];  // they wait here for the norms

  SENNIT_DEVICE Panel& square(int head) { return inputs[head / 2].panels[head % 2]; }
};
static_assert(sizeof(GdnPrepareShared) <= kGdnPrepareBytes && kGdnPrepareHeads == kGdnPrepareThreads / 32);

// Block row i of q k^T or of k k^T, and the sums of squares of its rows.
struct RowScores {
  Block blocks[4] = {};
  float squares[2] = {};

  SENNIT_DEVICE void add(const Panel& own, const Panel& k, int i) {
    Fragment rows[4], y;
    float shares[2];
    load_rows(rows, own, i), row_products(shares, rows, rows);
    squares[0] += shares[0], squares[1] += shares[1];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (j > i) continue;
#pragma unroll
      for (int c = 0; c < 4; ++c) load_right(y, k, j, c), multiply(blocks[j], rows[c], y);
    }
  }

  // Multiplies each row by its norm's factor, which also goes to `slots`, and by `scale`.
  SENNIT_DEVICE void finish(float* slots, const Recurrence& in, float scale, int i) {
    finish_norms(squares, slots, in, i);
#pragma unroll
    for (int n = 0; n < 32; ++n) blocks[n / 8][n % 8] *= scale * squares[own_row(n % 8)];
  }
};

SENNIT_DEVICE void write_factors(GdnFactors& to, GdnPrepareShared& shared, const Recurrence& in, int warp) {
  const ScalarGates& gates = shared.gates[warp][lane_index()];
  gates.write(to, shared.norms, in);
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
  const int first_head = key_head * in.group + skipped;
  GdnOperands* operands = static_cast<GdnOperands*>(p.operands) + record_index(in, chunk, first_head);

  // Panels of 64 channels take turns in the two tiles.
  const auto load = [&](int panel) {
    if (64 * panel < in.key_size) {
      Panel(&to)[2] = shared.inputs[panel % 2].panels;
      copy_tile<kGdnPrepareThreads>(to[0], in.q, chunk, key_head, in.key_size, 64 * panel);
      copy_tile<kGdnPrepareThreads>(to[1], in.k, chunk, key_head, in.key_size, 64 * panel);
    }
    copy_commit();
  };
  load(0), load(1);
  if (warp < heads) {
    ScalarGates gates;
    gates.start(in, chunk, first_head + warp), gates.activate(in, chunk), gates.accumulate();
    report_steps(gates.b, p, chunk, first_head + warp);
    shared.gates[warp][lane_index()] = gates;
  }

  // The last row has the most blocks, so the blocks of an SM give it to different schedulers.
  const int i = (warp + blockIdx.x) % 4;
  RowScores queries, keys;
#pragma unroll 1
  for (int panel = 0; 64 * panel < in.key_size; ++panel) {
    const Panel(&inputs)[2] = shared.inputs[panel % 2].panels;
    copy_wait<1>();
    sync_block();
    queries.add(inputs[0], inputs[1], i), keys.add(inputs[1], inputs[1], i);
    if (64 * (panel + 2) < in.key_size) sync_block();
    load(panel + 2);
  }
  copy_wait<0>();
  queries.finish(shared.norms[0], in, in.scale, i), keys.finish(shared.norms[1], in, -1.0f, i);
  sync_block();
  if (warp < heads) write_factors(operands[warp].factors, shared, in, warp);
  sync_block();
#pragma unroll 1
  for (int head = 0; head < heads; ++head) {
    weigh_scores(operands[head].squares.scores, shared, queries.blocks, keys.blocks, head, i);
  }
  sync_block();
#pragma unroll 1
  for (int head = 0; head < heads; ++head) {
    finish_inverse(operands[head].squares.inverse, shared.square(head), (i + 3 * head) % 4);
  }
}

}  // namespace sennit::delta_rule::portable
