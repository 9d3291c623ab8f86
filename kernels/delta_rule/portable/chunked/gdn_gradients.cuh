// The gated delta rule's dq, dk, dg and dbeta, from the states that the two scans saved. No chunk waits for another:
//   dP = dO E^T      dA = -dV E^T      dQ = dO S^T + dP W      dK = -dV S^T + dA W      dW = E Z^T + dP^T Q + dA^T K
// each term with its decay. dq and dk stay in registers over a group's heads. dg and dbeta are sums over the
// channels, so a block with too few warps for those takes them in two parts.
#pragma once

#include "delta_rule/chunks/token_pairs.cuh"
#include "delta_rule/portable/chunked/gradients.cuh"

namespace sennit::delta_rule::portable {

// What the warps find apart about one head.
template <int Warps>
struct alignas(16) PathSums {
  WarpShares<Warps> by_state[2];  // the decayed paths from the entering state to a token, and <k, E Z^T>
  float arriving[20][16];         // by dealt block: the paths from an earlier token of the chunk
  float leaving[20][16];          // and those to a later one, without the token's step
  TokenVector own;                // the path from a token to its own output, without its step
  float through[Warps];           // <S, Z>
};

// A chunk of q or k in the channels of so many warps.
template <int Warps>
struct WarpKeys {
  Panel panels[(Warps + 3) / 4];
};

template <int Warps>
struct GdnGradientShared {
  WarpKeys<Warps> inputs[2];  // q and k
  StripRing<Warps> ring;
  Triangle squares[2];  // the gradients of q k^T and of k k^T
  GdnFactors factors;
  PathSums<Warps> sums;
  TokenVector earlier[2];
};
static_assert(sizeof(GdnGradientShared<8>) <= kGradientBytes);
static_assert(sizeof(GdnGradientShared<6>) <= kGradientBytes96 && sizeof(GdnGradientShared<4>) <= kGradientBytes64);

// A block of scores, rounded to bf16 unless it must be precise.
template <bool Precise>
struct Scores {
  Block whole = {};
  Fragment rounded = {};

  SENNIT_DEVICE float at(int e) const { return Precise ? whole[e] : element(rounded, e); }
};

// A block of q k^T or k k^T.
template <bool Precise, int Warps>
SENNIT_DEVICE void find_scores(Scores<Precise>& scores, const WarpKeys<Warps> (&inputs)[2], const DealtTo<Warps>& at) {
  Fragment x, y;
  fill(scores.whole, 0.0f);
#pragma unroll
  for (int c = 0; c < Warps; ++c) {
    load(x, inputs[at.keys], at.i, c), load_right(y, inputs[1], at.j, c), multiply(scores.whole, x, y);
  }
  pack(scores.rounded, scores.whole);
}

// Adds the paths through a state to dq and dk.
template <int Warps>
SENNIT_DEVICE void add_state_terms(Block (&d)[2][4], ValueProducts<Warps>& products, GdnGradientShared<Warps>& shared,
                                   int warp) {
  const RowFactors& rows = shared.factors.rows;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    Fragment q, k;
    load_transposed(q, shared.inputs[0], i, warp), load_transposed(k, shared.inputs[1], i, warp);
    Block &read = products.read[i], &recalled = products.recalled[i], &written = products.written[i];
    weigh_columns(read, rows.q_read, i), weigh_columns(recalled, rows.k_read, i);
    const auto write = load_columns(rows.write, i);
    float arriving[4] = {}, stored[4] = {};
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const int column = own_column(e);
      arriving[column] += element(q, e) * read[e] - element(k, e) * recalled[e];
      stored[column] += element(k, e) * written[e];
      d[0][i][e] += read[e];
      d[1][i][e] += written[e] * write.at[column] - recalled[e];
    }
    store_column_sums(shared.sums.by_state[0].of[warp], i, arriving);
    store_column_sums(shared.sums.by_state[1].of[warp], i, stored);
  }
  float through[2];
  diagonal(through, products.through);
  const float total = sum_lanes<4, 32>(through[0] + through[1]);
  if (lane_index() == 0) shared.sums.through[warp] = total;
}

// Turns a block of dO E^T or dV E^T into the gradient of the scores, and sums its paths. A path's two ends get the same
// fp32 value, so that it cancels where it does not cross.
template <bool Precise, int Warps>
SENNIT_DEVICE void write_square(GdnGradientShared<Warps>& shared, const Block& square, const Scores<Precise>& scores,
                                const DealtTo<Warps>& at, float scale) {
  const GdnFactors& factors = shared.factors;
  float levels[2], norms[2], own[2] = {}, arriving[2] = {}, leaving[4] = {};
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int slot = row_slot(at.i, row);
    levels[row] = factors.level[slot];
    norms[row] = at.keys ? -factors.tokens.k_norm[slot] : scale * factors.tokens.q_norm[slot];
  }
  const auto column_levels = load_columns(factors.level, at.j);
  const auto b = load_columns(factors.tokens.b, at.j), k_norms = load_columns(factors.tokens.k_norm, at.j);
  Block gradient;
#pragma unroll
  for (int e = 0; e < 8; ++e) {
    const int row = own_row(e), column = own_column(e), apart = lag(at.i, at.j, e);
    const float decay = fast_exp2(levels[row] - column_levels.at[column]), step = b.at[column] * k_norms.at[column];
    const float weighted = apart >= at.keys ? square[e] * norms[row] * decay : 0.0f;
    const float path = weighted * scores.at(e), crossing = apart == 0 ? 0.0f : path;
    gradient[e] = weighted * step;
    own[row] = apart == 0 ? path : own[row];
    leaving[column] += crossing;
    arriving[row] = fmaf(crossing, step, arriving[row]);
  }
  Fragment packed;
  pack(packed, gradient);
  store(shared.squares[at.keys].at(at.i, at.j), packed);
  store_column_sums(shared.sums.leaving[at.number], 0, leaving);
  store_row_sums(shared.sums.arriving[at.number], 0, arriving);
  if (!at.keys && at.i == at.j) store_row_sums(shared.sums.own, at.i, own);
}

// Adds the paths between the chunk's tokens to dq and dk.
template <int Warps>
SENNIT_DEVICE void add_pair_terms(Block (&d)[2][4], const GdnGradientShared<Warps>& shared, int warp) {
  Fragment x[2][4], y;
#pragma unroll
  for (int n = 0; n < 8; ++n) load_transposed(x[n / 4][n % 4], shared.inputs[n / 4], n % 4, warp);
#pragma unroll
  for (int n = 0; n < 32; ++n) {
    const int keys = n % 2, i = n / 2 % 4, j = n / 8;
    if (j > i) continue;
    load_right(y, shared.squares[keys].at(i, j)), multiply(d[keys][i], x[1][j], y);
    load_right_transposed(y, shared.squares[keys].at(i, j)), multiply(d[1][j], x[keys][i], y);
  }
}

// One warp turns a head's sums into dg and dbeta, with two neighbouring tokens in each lane. It `adds` to
// what it stored for the first part of the channels.
template <int Warps>
SENNIT_DEVICE void store_gate_gradients(const PathSums<Warps>& sums, const GdnFactors& factors,
                                        const ChunkedGradientParams& p, const Span& chunk, int head, bool adds) {
  const Recurrence& in = p.inputs;
  const int first_slot = column_slot(2 * lane_index()), block = lane_index() / 8;
  float ending[2], stored[2], db[2], da[2], through = 0.0f;
#pragma unroll
  for (const float share : sums.through) through += share;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int slot = first_slot + i;
    float arriving = sums.by_state[0].total(slot), leaving = 0.0f;
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const int first = n / 4 * 10, other = n % 4;
      if (other <= block) arriving += sums.arriving[first + Triangle::index(block, other)][slot % 16];
      if (other >= block) leaving += sums.leaving[first + Triangle::index(other, block)][slot % 16];
    }
    const float k_norm = factors.tokens.k_norm[slot], step = factors.tokens.b[slot] * k_norm;
    const float to_end = fast_exp2(factors.level[kPortableChunk - 1] - factors.level[slot]);
    const float written = sums.by_state[1].total(slot) * to_end;
    ending[i] = arriving - leaving * step;
    stored[i] = written * step;
    db[i] = (leaving + sums.own[slot] + written) * k_norm;
  }
  sum_crossing_paths(da, ending, stored, through * factors.rows.decay);

  float shares[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = chunk.start + 2 * lane_index() + i, slot = first_slot + i;
    if (token >= chunk.end) continue;
    const int64_t index = dense_index(in, chunk.batch, token, in.value_heads, head);
    const float dg = da[i] * factors.gate_slope[slot];
    const auto put = [&](const DenseArray& to, float x) {
      store_float(to.data, index, to.dtype, adds ? x + load_float(to.data, index, to.dtype) : x);
    };
    put(p.dg, dg), put(p.d_beta, db[i] * factors.tokens.beta_slope[slot]);
    shares[0] += dg, shares[1] += da[i] * factors.a_log_slope[slot];
  }
  if (!p.gate_partials) return;
  for (float& share : shares) share = sum_lanes<1, 32>(share);
  if (const int lane = lane_index(); lane < 2) {
    float& partial = p.gate_partials[2 * record_index(in, chunk, head) + lane];
    partial = (lane ? shares[1] : shares[0]) + (adds ? partial : 0.0f);
  }
}

template <bool Precise, int Warps, class Trail>
SENNIT_DEVICE void find_part(const ChunkedGradientParams& p, const Span& chunk, int key_head, const Trail& trail,
                             int first) {
  using Dealt = DealtTo<Warps>;
  constexpr int kThreads = 32 * Warps, kCopiers = Warps == 8 ? 256 : 128;
  // A block that shares its SM has too few registers to keep anything while it sums over the values.
  constexpr bool kParks = Warps < kChannelWarps;
  GdnGradientShared<Warps>& shared = shared_memory<GdnGradientShared<Warps>>();
  const Recurrence& in = p.inputs;
  const int warp = int(unsigned(warp_index()) % Warps);
  const KeyPart part = {first, Warps < kChannelWarps || first + kMostKeys >= in.key_size, shared.earlier};
  StripFeed<Warps> feed(shared.ring, p, chunk, trail, key_head * in.group, in.group, first / 16);
  if (Warps != 6 || warp < 4) {
    copy_tile<kCopiers>(shared.inputs[0], in.q, chunk, key_head, in.key_size, first);
    copy_tile<kCopiers>(shared.inputs[1], in.k, chunk, key_head, in.key_size, first);
  }

  Block d[2][4] = {};
  volatile float parked[kParks ? 64 : 1];
  Scores<Precise> scores[Dealt::kTurns];
#pragma unroll 1
  for (int member = 0;; ++member) {
    const int head = key_head * in.group + member;
    const GdnFactors& factors = trail.template factors<GdnFactors>(head);
    ValueProducts<Warps> products;
    feed.sum_head(products, warp, [&] { copy_record<kThreads>(shared.factors, factors); });
#pragma unroll
    for (int n = 0; kParks && n < 8; ++n) fill(d[n / 4][n % 4], 0.0f);
    add_state_terms(d, products, shared, warp);
#pragma unroll
    for (int turn = 0; turn < Dealt::kTurns; ++turn) {
      const Dealt at(unsigned(afresh(warp)) % Warps, turn);
      if (!at.exists()) continue;
      if (kParks || member == 0) find_scores(scores[turn], shared.inputs, at);
      write_square(shared, products.squares[turn], scores[turn], at, in.scale);
    }
    sync_block();
    if (warp == Warps - 1) store_gate_gradients(shared.sums, shared.factors, p, chunk, head, first > 0);
    sync_warp();
    add_pair_terms(d, shared, warp);
    if (kParks && member > 0) {
#pragma unroll
      for (int n = 0; n < 64; ++n) d[n / 32][n / 8 % 4][n % 8] += parked[kParks * n];
    }
    if (member == in.group - 1) break;
#pragma unroll
    for (int n = 0; kParks && n < 64; ++n) parked[n] = d[n / 32][n / 8 % 4][n % 8];
  }
  finish_copies();
  store_key_gradients(d, shared.inputs, shared.sums.by_state, shared.factors.tokens, p, chunk, key_head, warp, part);
}

template <bool Precise, int Warps, class Trail>
SENNIT_DEVICE void gdn_gradients(const ChunkedGradientParams& p, const Span& chunk, int key_head, const Trail& trail) {
#pragma unroll 1
  for (int first = 0;; first += kMostKeys) {
    find_part<Precise, Warps>(p, chunk, key_head, trail, first);
    if (Warps < kChannelWarps || first + kMostKeys >= p.inputs.key_size) return;
    sync_block();
  }
}

}  // namespace sennit::delta_rule::portable
