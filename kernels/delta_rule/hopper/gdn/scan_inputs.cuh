// What enters and leaves a scan's stages. Each function is one warp's work.
#pragma once

#include "delta_rule/hopper/gdn/scan_shared.cuh"
#include "delta_rule/recurrence/inputs.cuh"
#include "tiles/lanes.cuh"

namespace sennit::delta_rule::hopper::gdn {

template <Job J>
SENNIT_DEVICE void load_keys(const GdnScanParams& p, const Turn& turn) {
  if (elect_lane()) {
    Mbarrier& barrier = turn.barriers().keys;
    Place at = turn.shared.walk.place(turn.chunk(J));
    at.head /= p.inputs.group;
    mbarrier_arrive_expecting(barrier, (J == kSummary ? 1 : 2) * sizeof(Tile));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto load = [&](Panel& to, const TensorMap& map) {
        tma_load(shared_address(&to), map, 64 * half, at.head, at.token, at.batch, barrier);
      };
      load(turn.stage().k(half), p.k);
      if (J != kSummary) load(turn.stage().q(half), p.q);
    }
  }
  sync_warp();
}

template <Job J>
SENNIT_DEVICE void load_values(const GdnScanParams& p, const Turn& turn) {
  if (elect_lane()) {
    mbarrier_arrive_expecting(turn.barriers().values, sizeof(Tile));
    load_tile(turn.stage().x, p.x, turn.shared.walk.place(turn.chunk(J)), turn.barriers().values);
  }
  sync_warp();
}

template <Job J>
SENNIT_DEVICE void store_result(const GdnScanParams& p, const Turn& turn) {
  store_chunk(p.out, p.inputs, turn.shared.walk, turn.chunk(J), turn.stage().x, lane_index(), 32);
  if (J == kBackward && lane_index() == 0) {
    const int64_t record = turn.shared.walk.record(p.inputs, turn.chunk(J));
    bulk_store(static_cast<ChunkFactors*>(p.factors) + record, shared_address(&turn.factors()), sizeof(ChunkFactors));
  }
  store_commit();
  sync_warp();
}

// A chunk's g or beta at the two neighbouring tokens of a lane. They are fetched a turn before they are used.
template <Job J>
struct TokenPair {
  Element raw[2];

  SENNIT_DEVICE void fetch(const TokenRows& from, const Turn& turn) {
    const Place at = turn.shared.walk.place(turn.chunk(J));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = at.token + min(2 * lane_index() + i, turn.tokens(J) - 1);
      raw[i].fetch(from.data, row_index(from, at.batch, token, at.head), from.dtype);
    }
  }

  // Past the sequence's end nothing decays. `rate` is exp(A_log).
  SENNIT_DEVICE void write_levels(const Recurrence& in, const Turn& turn, float rate, float bias) const {
    Gate gates[2];
    activate_gates(gates, in, {raw[0].value(in.g.dtype), raw[1].value(in.g.dtype)}, {bias, bias}, rate);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (2 * lane_index() + i >= turn.tokens(J)) gates[i] = {};
    }
    ChunkFactors& to = turn.factors();
    const int slot = column_slot(2 * lane_index());
    const float first = gates[0].log_decay * kLog2E, both = first + gates[1].log_decay * kLog2E;
    const float before = sum_before_lane(both);
    write_floats(to.level + slot, {before + first, before + both});
    if (lane_index() == 31) to.decay = fast_exp2(before + both);
    if (J != kBackward) return;
    write_floats(to.gate_slope + slot, {gates[0].slope, gates[1].slope});
    write_floats(to.a_log_slope + slot, {gates[0].a_log_slope, gates[1].a_log_slope});
  }

  // Writes b, which is 0 past the sequence's end. The scores' group turns it into the step.
  SENNIT_DEVICE void write_steps(const GdnScanParams& p, const Turn& turn) const {
    const Recurrence& in = p.inputs;
    Activation b[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane_index() + i;
      b[i] = activate_beta(raw[i].value(in.beta.dtype), in.beta_ceiling);
      if (token >= turn.tokens(J)) {
        b[i] = {};
      } else if (J == kForward && p.beta_active) {
        p.beta_active[turn.shared.walk.row(in, turn.chunk(J)) + token * in.value_heads] = b[i].value;
      }
    }
    const int slot = column_slot(2 * lane_index());
    write_floats(turn.factors().step + slot, {b[0].value, b[1].value});
    if (J == kBackward) write_floats(turn.factors().beta_slope + slot, {b[0].slope, b[1].slope});
  }
};

}  // namespace sennit::delta_rule::hopper::gdn
