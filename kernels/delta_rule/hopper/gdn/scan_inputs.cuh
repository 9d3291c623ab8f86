// What enters and leaves a scan's stages. Each function is one warp's work.
#pragma once

#include "delta_rule/hopper/gdn/levels.cuh"
#include "delta_rule/hopper/gdn/scan_shared.cuh"
#include "delta_rule/hopper/token_numbers.cuh"
#include "delta_rule/recurrence/inputs.cuh"
#include "primitives/grid.cuh"

namespace sennit::delta_rule::hopper::gdn {

template <Job J>
SENNIT_DEVICE void load_keys(const GdnScanParams& p, const Turn<J>& turn) {
  if (elect_lane()) {
    Mbarrier& barrier = turn.barriers().keys;
    const Place at = turn.place();
    mbarrier_arrive_expecting<true>(barrier, 2 * sizeof(Tile) + (backwards(J) ? sizeof(ChunkFactors) : 0));
    if (backwards(J))
      bulk_load(shared_address(&turn.factors()), &turn.history(p).factors, sizeof(ChunkFactors), barrier);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto load = [&](Panel& to, const TensorMap& map, int head) {
        tma_load(shared_address(&to), map, 64 * half, head, at.token, at.batch, barrier);
      };
      load(turn.keys().k(half), p.k, turn.shared.key_head);
      load(turn.keys().q(half), J == kSummary ? p.x : p.q, J == kSummary ? at.head : turn.shared.key_head);
    }
  } else {
    mbarrier_follow(turn.barriers().keys);
  }
  sync_warp();
}

template <Job J>
SENNIT_DEVICE void load_values(const GdnScanParams& p, const Turn<J>& turn) {
  if (elect_lane()) {
    mbarrier_arrive_expecting(turn.barriers().values, sizeof(Tile));
    load_tile(turn.x(), p.x, turn.place(), turn.barriers().values);
  }
  sync_warp();
}

template <Job J>
SENNIT_DEVICE void store_result(const GdnScanParams& p, const Turn<J>& turn, const Tile& result) {
  store_chunk(p.out, p.inputs, turn.shared.walk, turn.chunk(), result, lane_index(), 32);
  store_commit();
  sync_warp();
}

template <Job J>
SENNIT_DEVICE void save_factors(const GdnScanParams& p, const Turn<J>& turn) {
  if (elect_lane()) {
    bulk_store(&turn.history(p).factors, shared_address(&turn.factors()), sizeof(ChunkFactors));
    store_commit();
  }
  sync_warp();
}

// A lane's two neighbouring tokens of g or beta, chunk after chunk.
template <Job J>
struct TokenStream {
  const uint8_t* next;
  TokenNumber raw[2];

  SENNIT_DEVICE TokenStream(const TokenRows& x, const Turn<J>& first)
      : next(TokenNumber::address(x, first.shared.walk.offset(x, first.chunk()) + 2 * lane_index() * x.token_stride)) {}

  SENNIT_DEVICE void fetch(const TokenRows& x, int tokens) {
    const int64_t pitch = x.token_stride * TokenNumber::size(x.dtype),
                  step = (J == kForward ? kChunk : -kChunk) * pitch;
#pragma unroll
    for (int i = 0; i < 2; ++i) raw[i].fetch(next + i * pitch, x.dtype, 2 * lane_index() + i < tokens);
    next += step;
  }
};

// One warp reads g and beta. They are fetched a turn before they are used.
template <Job J>
struct GateReader {
  TokenStream<J> g, beta;
  float rate, bias;  // exp(A_log) and dt_bias
  float largest_b = 0.0f;

  SENNIT_DEVICE GateReader(Shared<J>& shared, const Recurrence& in, uint32_t turns)
      : g(in.g, {shared, 0}), beta(in.beta, {shared, 0}) {
    fetch({shared, 0}, in, turns);
    rate = fast_exp(load_or_zero(in.a_log, shared.walk.head)), bias = load_or_zero(in.dt_bias, shared.walk.head);
  }

  SENNIT_DEVICE void fetch(const Turn<J>& turn, const Recurrence& in, uint32_t turns) {
    if (turn.count >= turns) return;
    const int tokens = turn.tokens();
    g.fetch(in.g, tokens), beta.fetch(in.beta, tokens);
  }

  SENNIT_DEVICE void write(const GdnScanParams& p, const Turn<J>& turn) {
    write_levels(p.inputs, turn), write_steps(p, turn);
    if (J == kForward && p.history) fence_async_proxy();
    sync_warp();
  }

 private:
  // Past the sequence's end nothing decays.
  SENNIT_DEVICE void write_levels(const Recurrence& in, const Turn<J>& turn) const {
    Gate gates[2];
    activate_gates(gates, in, {g.raw[0].value(in.g.dtype), g.raw[1].value(in.g.dtype)}, {bias, bias}, rate);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (2 * lane_index() + i >= turn.tokens()) gates[i] = {};
    }
    ChunkFactors& to = turn.factors();
    const int slot = column_slot(2 * lane_index());
    sum_levels(to, gates);
    if (J != kForward) return;
    write_floats(to.gate_slope + slot, {gates[0].slope, gates[1].slope});
    write_floats(to.a_log_slope + slot, {gates[0].a_log_slope, gates[1].a_log_slope});
  }

  // Writes b, which is 0 past the sequence's end. The scores' group turns it into the step.
  SENNIT_DEVICE void write_steps(const GdnScanParams& p, const Turn<J>& turn) {
    const Recurrence& in = p.inputs;
    Activation b[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane_index() + i;
      b[i] = activate_beta(beta.raw[i].value(in.beta.dtype), in.beta_ceiling);
      if (token >= turn.tokens()) {
        b[i] = {};
      } else if (J == kForward && p.beta_active) {
        p.beta_active[turn.shared.walk.row(in, turn.chunk()) + token * in.value_heads] = b[i].value;
      }
    }
    const int slot = column_slot(2 * lane_index());
    write_floats(turn.factors().step + slot, {b[0].value, b[1].value});
    if (J != kForward) return;
    write_floats(turn.factors().beta_slope + slot, {b[0].slope, b[1].slope});
    largest_b = fmaxf(largest_b, fmaxf(b[0].value, b[1].value));
  }
};

// Each round this warp writes a chunk's gates, and then empties a stage and fills it with that chunk. It does nothing
// else, since a fence would wait for its loads from global memory, which take half of a turn.
template <Job J>
SENNIT_DEVICE void run_inputs(Shared<J>& shared, const GdnScanParams& p, uint32_t turns) {
  constexpr uint32_t kSets = Turn<J>::kBarrierSets;
  const Recurrence& in = p.inputs;
  GateReader<J> gates(shared, in, backwards(J) ? 0 : turns);
#pragma unroll 1
  for (uint32_t count = 0; count < turns + (J == kForward ? kSets : 0); ++count) {
    const Turn<J> turn{shared, count}, finished{shared, count - kSets};
    if (!backwards(J) && count < turns) gates.write(p, turn), gates.fetch({shared, count + 1}, in, turns);
    turn.wait_for_earlier(kSets);
    if (count < turns) load_keys(p, turn);
    if constexpr (J == kForward) {
      if (count >= kSets) store_result(p, finished, finished.x());
      if (count >= kSets && p.history) save_factors(p, finished);
      store_wait<0>();
      sync_warp();
    }
    if constexpr (J != kSummary) {
      if (count < turns) load_values(p, turn);
    }
  }
  if (backwards(J)) return;
  wait_for_previous_grid();  // which starts the marks. A launch without a table has not yet waited.
  if (needs_mark(p.marks, gates.largest_b)) mark(p.marks, in, shared.walk.segment.sequence, shared.walk.head);
}

}  // namespace sennit::delta_rule::hopper::gdn
