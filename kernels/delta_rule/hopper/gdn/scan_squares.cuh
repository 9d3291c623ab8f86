// The two warpgroups that work a turn ahead of the state, on what no state enters. A warp owns 16 tokens.
//   keys:  A = (K W^T) * L, below the diagonal, and T = (I + A)^-1      queries:  P = (Q W^T) * L, on and below it
// The queries have less to do, so their warps also serve the stages.
#pragma once

#include "delta_rule/hopper/gdn/scan_inputs.cuh"
#include "delta_rule/hopper/inverse.cuh"

namespace sennit::delta_rule::hopper::gdn {

// Both groups call it. Only a sequence's last chunk has a tail, and that is never in a summary.
template <Job J>
SENNIT_DEVICE void wait_for_keys(const Turn& turn) {
  turn.wait(&StageBarriers::keys);
  if (J == kSummary) return;
  const int tokens = shuffle(turn.tokens(J), 0);
  if (tokens == kChunk) return;
  turn.wait(&StageBarriers::values);
  const auto clear = [=](Tile& tile) { clear_rows(tile, tokens, kChunk, thread_index() % 256, 256); };
  clear(turn.stage().q), clear(turn.stage().k), clear(turn.stage().x);
  fence_async_proxy();
  sync_named(kTailBarrier, 256);
}

SENNIT_DEVICE void find_scores(Block (&scores)[4], const Tile& rows, const Tile& k) {
  begin_products();
  product<kAssign, 8>(scores, over_columns(rows), over_columns(k));
  wgmma_commit();
  end_products(scores);
}

// Stores the warp's rows of P or of -A, whose rows lie at least `least_lag` tokens after their columns.
SENNIT_DEVICE void write_square(Panel& to, const Block (&scores)[4], const float (&norms)[2],
                                const ChunkFactors& factors, int least_lag, int warp) {
  const float rows[2] = {factors.level[row_slot(warp, 0)], factors.level[row_slot(warp, 1)]};
  const Lag lag(warp);
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    const auto levels = load_columns(factors.level, c), steps = load_columns(factors.step, c);
    Block weighted;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const float decay = fast_exp2(rows[own_row(e)] - levels.at[own_column(e)]);
      weighted[e] = lag(c, e) >= least_lag ? scores[c][e] * norms[own_row(e)] * steps.at[own_column(e)] * decay : 0.0f;
    }
    Fragment packed;
    pack(packed, weighted);
    store(to, warp, c, packed);
  }
}

// 1 / |x| in the lane's two rows, from the warp's block on the diagonal of x x^T.
SENNIT_DEVICE void find_norms(float (&norms)[2], const Block& products, const Recurrence& in) {
  diagonal(norms, products);
  for (float& norm : norms) norm = in.normalize ? inverse_norm(norm) : 1.0f;
}

template <Job J>
SENNIT_DEVICE void find_inverse(const Recurrence& in, const Turn& turn, int warp) {
  ChunkFactors& factors = turn.factors();
  Block scores[4], own;
  float norms[2];
  wait_for_keys<J>(turn);
  find_scores(scores, turn.stage().k, turn.stage().k);
#pragma unroll
  for (int e = 0; e < 8; ++e)
    own[e] = warp < 2 ? (warp == 0 ? scores[0][e] : scores[1][e]) : (warp == 2 ? scores[2][e] : scores[3][e]);
  find_norms(norms, own, in);
  if (const int row = lane_index() % 4; row < 2) {
    const int slot = row_slot(warp, row);
    const float norm = row ? norms[1] : norms[0], level = factors.level[slot], step = factors.step[slot] * norm;
    if (J == kBackward) factors.k_norm[slot] = norm;
    factors.step[slot] = step;
    factors.k_read[slot] = fast_exp2(level) * norm;
    factors.write[slot] = fast_exp2(factors.level[kChunk - 1] - level) * step;
  }
  warp_arrive(turn.barriers().normed);
  turn.wait_for_earlier(2);
  turn.wait(&StageBarriers::normed);

  Panel& square = turn.squares().inverse;
  write_square(square, scores, {-norms[0], -norms[1]}, factors, 1, warp);
  sync_warp();
  Fragment N;
  load(N, square, warp, warp);
  invert(square, N, warp, kInverseBarrier);
  warp_publish(turn.barriers().ready);
}

template <Job J>
SENNIT_DEVICE void run_keys(ScanShared& shared, const GdnScanParams& p, uint32_t turns, int warp) {
#pragma unroll 1
  for (uint32_t count = 0; count < turns; ++count) find_inverse<J>(p.inputs, {shared, count}, afresh(warp) & 3);
}

template <Job J>
SENNIT_DEVICE void find_query_scores(const Recurrence& in, const Turn& turn, int warp) {
  ChunkFactors& factors = turn.factors();
  Block scores[4], own = {};
  float norms[2];
  wait_for_keys<J>(turn);
#pragma unroll
  for (int c = 0; c < 8; ++c) {
    Fragment q;
    load(q, turn.stage().q, warp, c);
    multiply(own, q, q);
  }
  find_norms(norms, own, in);
  if (const int row = lane_index() % 4; row < 2) {
    const int slot = row_slot(warp, row);
    const float norm = row ? norms[1] : norms[0];
    if (J == kBackward) factors.q_norm[slot] = norm;
    factors.q_read[slot] = fast_exp2(factors.level[slot]) * norm * in.scale;
  }
  sync_warp();
  find_scores(scores, turn.stage().q, turn.stage().k);
  turn.wait(&StageBarriers::normed);
  write_square(turn.squares().scores, scores, {norms[0] * in.scale, norms[1] * in.scale}, factors, 0, warp);
  warp_publish(turn.barriers().ready);
}

// Each round empties a stage and fills it again. While its stores read it, the group finds P for the chunk before.
template <Job J>
SENNIT_DEVICE void run_queries(ScanShared& shared, const GdnScanParams& p, uint32_t turns, int warp) {
  const Recurrence& in = p.inputs;
  const bool decaying = warp == 0, gating = warp < 2, loading = warp == 2, storing = warp == 3;
  const TokenRows& gate = decaying ? in.g : in.beta;
  TokenPair<J> pair;
  if (gating && turns > 0) pair.fetch(gate, {shared, 0});
  const float rate = fast_exp(load_or_zero(in.a_log, shared.walk.head)), bias = load_or_zero(in.dt_bias, shared.walk.head);
#pragma unroll 1
  for (uint32_t count = 0; count < turns + kStages; ++count) {
    const Turn turn{shared, count};
    turn.wait_for_earlier(kStages);
    if (loading && count < turns) load_keys<J>(p, turn);
    if (J != kSummary) {
      if (storing && count >= kStages && shuffle(int(shared.stores), 0)) store_result<J>(p, {shared, count - kStages});
      if (count >= 1 && count <= turns) find_query_scores<J>(in, {shared, count - 1}, afresh(warp) & 3);
      store_wait<0>();
    }
    sync_named(kEmptiedBarrier, 128);
    if (loading && count < turns) load_values<J>(p, turn);
    if (gating && count < turns) {
      if (decaying) {
        pair.write_levels(in, turn, rate, bias);
      } else {
        pair.write_steps(p, turn);
      }
      warp_arrive(turn.barriers().keys);
      if (count + 1 < turns) pair.fetch(gate, {shared, count + 1});
    }
  }
}

}  // namespace sennit::delta_rule::hopper::gdn
