// Finds all that a chunk's scans need and that no state enters, for all chunks at once:
//   P = (Q W^T) * L, on and below the diagonal      A = (K W^T) * L, below it      T = (I + A)^-1
// A block takes one key head and up to four of its value heads, which share q k^T and k k^T. Several blocks share an
// SM, and hide each other's waits.
#include "delta_rule/hopper/gdn/records.cuh"
#include "delta_rule/hopper/inverse.cuh"
#include "delta_rule/recurrence/inputs.cuh"
#include "tiles/lanes.cuh"

namespace sennit::delta_rule::hopper::gdn {

struct PrepareShared {
  Tile inputs[2];  // q and k, and then in their four panels each head's P, and then its T
  float norms[2][kChunk];
  float level[kPrepareHeads][kChunk], step[kPrepareHeads][kChunk];
  Mbarrier loaded;

  SENNIT_DEVICE Panel& square(int head) { return inputs[head / 2].panels[head % 2]; }
};
static_assert(sizeof(PrepareShared) <= kPrepareSharedBytes && kPrepareHeads == kPrepareThreads / 32);

// One head's gates at the two neighbouring tokens of a lane. Past the sequence's end nothing decays, and b is 0.
struct TokenGates {
  Gate gates[2] = {};
  Activation b[2] = {};

  SENNIT_DEVICE void find(const Recurrence& in, const ChunkPlace& place, int head) {
    Element g[2], beta[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = place.begin + min(2 * lane_index() + i, place.tokens - 1);
      g[i].fetch(in.g.data, row_index(in.g, place.batch, token, head), in.g.dtype);
      beta[i].fetch(in.beta.data, row_index(in.beta, place.batch, token, head), in.beta.dtype);
    }
    const float rate = fast_exp(load_or_zero(in.a_log, head)), bias = load_or_zero(in.dt_bias, head);
    activate_gates(gates, in, {g[0].value(in.g.dtype), g[1].value(in.g.dtype)}, {bias, bias}, rate);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      b[i] = activate_beta(beta[i].value(in.beta.dtype), in.beta_ceiling);
      if (2 * lane_index() + i >= place.tokens) gates[i] = {}, b[i] = {};
    }
  }
};

SENNIT_DEVICE void find_norms(PrepareShared& shared, const Recurrence& in, int tokens, int warp) {
#pragma unroll 1
  for (int keys = 0; keys < 2; ++keys) {
    clear_rows(shared.inputs[keys], max(tokens, 16 * warp), 16 * warp + 16, lane_index(), 32);
    sync_warp();
    Fragment x[8];
    float squares[2];
    load_rows(x, shared.inputs[keys], warp);
    row_products(squares, x, x);
    const int row = lane_index() % 4;
    const float norm = in.normalize ? inverse_norm(row ? squares[1] : squares[0]) : 1.0f;
    if (row < 2) shared.norms[keys][row_slot(warp, row)] = norm;
  }
}

// Warp w does it for the block's head w.
SENNIT_DEVICE void write_factors(ChunkFactors& to, PrepareShared& shared, const GdnPrepareParams& p,
                                 const TokenGates& x, int warp) {
  const int slot = column_slot(2 * lane_index());
  const float first = x.gates[0].log_decay * kLog2E, both = first + x.gates[1].log_decay * kLog2E;
  const float before = sum_before_lane(both), level[2] = {before + first, before + both}, last = shuffle(level[1], 31);
  float q_norm[2], k_norm[2], step[2], q_read[2], k_read[2], write[2];
  read_floats(q_norm, shared.norms[0] + slot);
  read_floats(k_norm, shared.norms[1] + slot);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float from_start = fast_exp2(level[i]);
    step[i] = x.b[i].value * k_norm[i];
    q_read[i] = from_start * q_norm[i] * p.inputs.scale;
    k_read[i] = from_start * k_norm[i];
    write[i] = fast_exp2(last - level[i]) * step[i];
  }
  write_floats(shared.level[warp] + slot, level);
  write_floats(shared.step[warp] + slot, step);
  write_floats(to.scan.q_read + slot, q_read);
  write_floats(to.scan.k_read + slot, k_read);
  write_floats(to.scan.write + slot, write);
  if (lane_index() == 0) to.scan.decay = fast_exp2(last);
  if (!p.taped) return;
  write_floats(to.level + slot, level);
  write_floats(to.q_norm + slot, q_norm);
  write_floats(to.k_norm + slot, k_norm);
  write_floats(to.step + slot, step);
  write_floats(to.beta_slope + slot, {x.b[0].slope, x.b[1].slope});
  write_floats(to.gate_slope + slot, {x.gates[0].slope, x.gates[1].slope});
  write_floats(to.a_log_slope + slot, {x.gates[0].a_log_slope, x.gates[1].a_log_slope});
}

// The warp's rows of scale Q k^T or of -K k^T.
SENNIT_DEVICE void find_scores(Block (&scores)[4], PrepareShared& shared, int keys, float scale, int warp) {
  begin_products();
  product<kAssign, 8>(scores, over_columns(shared.inputs[keys]), over_columns(shared.inputs[1]));
  wgmma_commit();
  const float rows[2] = {shared.norms[keys][row_slot(warp, 0)] * scale, shared.norms[keys][row_slot(warp, 1)] * scale};
  end_products(scores);
#pragma unroll
  for (int i = 0; i < 32; ++i) scores[i / 8][i % 8] *= rows[own_row(i)];
}

// Stores the warp's rows of P or of -A, whose rows lie at least `least_lag` tokens after their columns.
SENNIT_DEVICE void write_square(PrepareShared& shared, const Block (&scores)[4], int least_lag, int head, int warp) {
  const float rows[2] = {shared.level[head][row_slot(warp, 0)], shared.level[head][row_slot(warp, 1)]};
  const Lag lag(warp);
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    const auto levels = load_columns(shared.level[head], c), steps = load_columns(shared.step[head], c);
    Block weighted;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const float decay = fast_exp2(rows[own_row(e)] - levels.at[own_column(e)]);
      weighted[e] = lag(c, e) >= least_lag ? scores[c][e] * steps.at[own_column(e)] * decay : 0.0f;
    }
    Fragment packed;
    pack(packed, weighted);
    store(shared.square(head), warp, c, packed);
  }
}

SENNIT_DEVICE void send_square(PanelImage& to, const Panel& square) {
  fence_async_proxy();
  sync_block();
  if (thread_index() == 0) bulk_store(to, shared_address(&square), sizeof(Panel)), store_commit();
  sync_warp();
}

SENNIT_KERNEL(kPrepareThreads, 4) gdn_hopper_prepare(SENNIT_PARAMS(GdnPrepareParams) p) {
  PrepareShared& shared = fixed_shared_memory<PrepareShared>();
  const Recurrence& in = p.inputs;
  const int chunk = blockIdx.x / in.key_heads, key_head = blockIdx.x % in.key_heads, warp = warp_index() & 3;
  const int skipped = blockIdx.y * kPrepareHeads, heads = min(in.group - skipped, kPrepareHeads);
  const int first_head = key_head * in.group + skipped;
  const ChunkPlace place = place_of(p.chunks, in, chunk);
  if (place.tokens == 0) return;
  ChunkOperands* operands = static_cast<ChunkOperands*>(p.operands) + int64_t(chunk) * in.value_heads + first_head;

  if (threadIdx.x == 0) {
    mbarrier_init(shared.loaded, 1);
    fence_async_proxy();
    mbarrier_arrive_expecting(shared.loaded, sizeof(shared.inputs));
    load_tile(shared.inputs[0], p.q, {place.batch, place.begin, key_head}, shared.loaded);
    load_tile(shared.inputs[1], p.k, {place.batch, place.begin, key_head}, shared.loaded);
  }
  sync_block();
  TokenGates gates;
  if (warp < heads) gates.find(in, place, first_head + warp);
  mbarrier_wait(shared.loaded, 0);
  find_norms(shared, in, place.tokens, warp);
  fence_async_proxy();
  sync_block();
  if (warp < heads) {
    write_factors(operands[warp].factors, shared, p, gates, warp);
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane_index() + i;
      if (p.beta_active && token < place.tokens)
        p.beta_active[dense_index(in, place, token, in.value_heads, first_head + warp)] = gates.b[i].value;
    }
  }
  sync_warp();

  Block queries[4], keys[4];
  find_scores(queries, shared, 0, in.scale, warp);
  find_scores(keys, shared, 1, -1.0f, warp);
  sync_block();
#pragma unroll 1
  for (int head = 0; head < heads; ++head) {
    write_square(shared, queries, 0, head, afresh(warp) & 3);
    send_square(operands[head].scores, shared.square(head));
  }
  store_wait<0>();
  sync_block();
#pragma unroll 1
  for (int head = 0; head < heads; ++head) {
    write_square(shared, keys, 1, head, afresh(warp) & 3);
    sync_warp();
    Fragment own;
    load(own, shared.square(head), warp, warp);
    invert(shared.square(head), own, warp, 1);
    send_square(operands[head].inverse, shared.square(head));
  }
  store_wait<0>();
}

// Lists the chunks of a packed batch. A block takes one segment, and the batch's last one marks the unused entries.
SENNIT_KERNEL(kHelperThreads, 1) gdn_hopper_list(SENNIT_PARAMS(GdnListParams) p) {
  const Walk walk{p.segments[blockIdx.x], 0};
  if (walk.segment.pieces == 0) return;
  const int first = walk.segment.first_chunk;
  const int count = walk.segment.sequence == p.sequences - 1 && walk.last() ? p.chunks.count - first : walk.chunks();
  for (int i = threadIdx.x; i < count; i += kHelperThreads) {
    p.chunks.places[first + i] =
        i < walk.chunks() ? ChunkPlace{0, walk.place(i).token, walk.tokens_in(i)} : ChunkPlace{};
  }
}

}  // namespace sennit::delta_rule::hopper::gdn
