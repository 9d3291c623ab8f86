// The two warpgroups that work ahead of the state, on what no state enters. A warp owns 16 tokens. The first finds
//   P = (Q W^T) * L, on and below the diagonal      A = (K W^T) * L, below it
// Three warps of the second find T = (I + A)^-1. A summary has no P.
#pragma once

#include "delta_rule/hopper/gdn/scan_inputs.cuh"
#include "delta_rule/hopper/inverse.cuh"

namespace sennit::delta_rule::hopper::gdn {

template <Job J>
SENNIT_DEVICE void clear_tail(const Turn<J>& turn) {
  const int tokens = shuffle(turn.tokens(), 0);
  if (tokens == kChunk) return;
  turn.wait(&Barriers::values);
  const auto clear = [=](Tile& tile) { clear_rows(tile, tokens, kChunk, thread_index() % 128, 128); };
  clear(turn.keys().halves[0]), clear(turn.keys().halves[1]), clear(turn.x());
  fence_async_proxy();
  sync_named(kScoresBarrier, 128);
}

// |q|^2 in the lane's two rows.
SENNIT_DEVICE void sum_squares(float (&sums)[2], Keys& stage, int warp) {
  float shares[4] = {};
#pragma unroll
  for (int c = 0; c < 8; ++c) {
    Fragment x;
    load(x, stage.q(c / 4), warp, c % 4);
#pragma unroll
    for (int e = 0; e < 8; ++e) shares[e % 4] = fmaf(element(x, e), element(x, e), shares[e % 4]);
  }
  sums[0] = row_sum(shares[0] + shares[1]), sums[1] = row_sum(shares[2] + shares[3]);
}

// |k|^2 is the diagonal of k k^T.
SENNIT_DEVICE void take_diagonal(float (&entries)[2], const Block (&x)[4], int warp) {
  Block own;
#pragma unroll
  for (int e = 0; e < 8; ++e) own[e] = warp < 2 ? (warp == 0 ? x[0][e] : x[1][e]) : (warp == 2 ? x[2][e] : x[3][e]);
  diagonal(entries, own);
}

// The factors that depend on the norms.
template <Job J>
SENNIT_DEVICE void write_factors(ChunkFactors& factors, const float (&q_norms)[2], const float (&k_norms)[2],
                                 float scale, int warp) {
  const int row = lane_index() % 4;
  if (row >= 2) return;
  const int slot = row_slot(warp, row);
  const float q_norm = row ? q_norms[1] : q_norms[0], k_norm = row ? k_norms[1] : k_norms[0];
  const float level = factors.level[slot], last = factors.level[kChunk - 1], step = factors.step[slot] * k_norm;
  factors.step[slot] = step;
  factors.k_read[slot] = fast_exp2(level) * k_norm;
  factors.write[slot] = fast_exp2(last - level) * step;
  if (J != kSummary) factors.q_read[slot] = fast_exp2(level) * q_norm * scale;
  if (J != kSummary) factors.q_norm[slot] = q_norm;
  factors.k_norm[slot] = k_norm;
}

// Block `c` of L^T with W's steps, on and above the diagonal.
SENNIT_DEVICE void find_weights(Block& weights, const ChunkFactors& factors, const float (&row_levels)[2],
                                const float (&steps)[2], const Strip& strip, int c) {
  const auto levels = strip.columns(factors.level, c);
#pragma unroll
  for (int e = 0; e < 8; ++e) {
    const float decay = fast_exp2(levels.at[own_column(e)] - row_levels[own_row(e)]);
    weights[e] = strip.lag(c, e) <= 0 ? steps[own_row(e)] * decay : 0.0f;
  }
}

SENNIT_DEVICE void store_weighted(Panel& to, const Block& scores, const Vector<float, 4>& norms, float scale,
                                  const Block& weights, const Strip& strip, int c) {
  Block weighted;
#pragma unroll
  for (int e = 0; e < 8; ++e) weighted[e] = scores[e] * (scale * norms.at[own_column(e)]) * weights[e];
  strip.store_mirrored(to, c, weighted);
}

template <Job J>
SENNIT_DEVICE void find_scores(const Recurrence& in, const Turn<J>& turn, int warp) {
  constexpr bool kQueries = J != kSummary;
  ChunkFactors& factors = turn.factors();
  turn.wait(&Barriers::keys);
  // Only a sequence's last chunk has a tail, and that is never in a summary.
  if constexpr (kQueries) clear_tail(turn);

  Block both[8];
  Blocks &queries = with_q(both), &keys = with_k(both);
  float q_norms[2] = {}, k_norms[2];
  Keys& stage = turn.keys();
  begin_products();
  if (kQueries) {
    product<kAssign, 8>(both, over_channels(stage.k()), over_channels(stage.q()));
  } else {
    product<kAssign, 8>(keys, over_channels(stage.k()), over_channels(stage.k()));
  }
  wgmma_commit();
  if (J == kForward) sum_squares(q_norms, stage, warp);
  end_products(keys);
  if (kQueries) pin(queries);
  if (!backwards(J)) {
    take_diagonal(k_norms, keys, warp);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      q_norms[row] = in.normalize ? inverse_norm(q_norms[row]) : 1.0f;
      k_norms[row] = in.normalize ? inverse_norm(k_norms[row]) : 1.0f;
    }
    write_factors<J>(factors, q_norms, k_norms, in.scale, warp);
    sync_warp();
    sync_named(kScoresBarrier, 128);
  }

  float levels[2], steps[2];
  load_row_values(levels, factors.level, warp), load_row_values(steps, factors.step, warp);
  if constexpr (J == kBackward) {
    turn.wait(turn.barriers().room);
  } else {
    turn.wait_for_earlier(turn.kSquareSets);
  }
  const Strip strip(warp);
  // Block c is in place i.
  const auto weigh = [&](int c, int i) {
    // Loaded first, since a load would not pass a store, and takes long beside the tensor cores' own.
    const auto k_columns = strip.columns(factors.k_norm, c), q_columns = strip.columns(factors.q_norm, c);
    Block weights;
    find_weights(weights, factors, levels, steps, strip, c);
    store_weighted(turn.squares().inverse, keys[i], k_columns, -1.0f, weights, strip, c);
    if (kQueries) store_weighted(turn.squares().scores, queries[i], q_columns, in.scale, weights, strip, c);
    // The plain scores wait where their gradients will go.
    if constexpr (J == kBackward) {
      for (int of = 0; of < 2; ++of) strip.store(turn.shared.d_squares[of], c, both[4 * of + i]);
    }
  };
  if constexpr (J == kBackward) {
    const auto weigh_pair = [&](int c) {
      weigh(c, 2), weigh(c + 1, 3);
      if (c == 2) warp_arrive(turn.barriers().half_scored);
    };
    strip.for_pairs(weigh_pair, queries, keys);
  } else {
#pragma unroll
    for (int c = 3; c >= 0; --c) {
      if (c >= warp) weigh(c, c);
      if (c == 2) warp_arrive(turn.barriers().half_scored);
    }
  }
  if (kQueries) fence_async_proxy();
  warp_arrive(turn.barriers().scored);
}

// The last two rows of blocks come first, so the warp of the third goes on to the first.
template <Job J>
SENNIT_DEVICE void find_inverse(const Turn<J>& turn, int warp) {
  Panel& panel = turn.squares().inverse;
#pragma unroll 1
  for (int row = 1 + warp;; row = 0) {
    turn.wait(row >= 2 ? turn.barriers().half_scored : turn.barriers().scored);
    invert_diagonal<J != kBackwardSummary>(panel, row);
    if (row != 2) break;
  }
  sync_named(kDiagonalBarrier, 96);
  substitute_column(panel, warp, kInverseBarrier);
  warp_publish(turn.barriers().ready);
}

// The blocks above the diagonal are never written again.
template <Job J>
SENNIT_DEVICE void clear_squares(Shared<J>& shared, int warp) {
  for (Squares& squares : shared.squares) {
    for (int c = 0; c < warp; ++c) store(squares.inverse, c, warp, {}), store(squares.scores, c, warp, {});
  }
}

template <Job J>
SENNIT_DEVICE void run_scores(Shared<J>& shared, const GdnScanParams& p, uint32_t turns, int warp) {
  clear_squares(shared, warp);
#pragma unroll 1
  for (uint32_t count = 0; count < turns; ++count) {
    const Turn<J> turn{shared, count};
    find_scores(p.inputs, turn, afresh(warp) & 3);
  }
}

template <Job J>
SENNIT_DEVICE void run_inverse(Shared<J>& shared, uint32_t turns, int warp) {
#pragma unroll 1
  for (uint32_t count = 0; count < turns; ++count) find_inverse(Turn<J>{shared, count}, afresh(warp) & 3);
}

}  // namespace sennit::delta_rule::hopper::gdn
