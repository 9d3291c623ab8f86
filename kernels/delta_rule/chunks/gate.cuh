// Turns g into log decays, and their gradients into dg. A warp owns 16 channels (rows) of a chunk's tokens (columns).
#pragma once

#include "delta_rule/activations.cuh"
#include "delta_rule/recurrence/params.cuh"
#include "tiles/elements.cuh"
#include "tiles/fragment.cuh"

namespace sennit::delta_rule {

// Calls visit(block, element) for each of a lane's 32 values.
template <class Visit>
SENNIT_DEVICE void for_chunk(Visit visit) {
#pragma unroll
  for (int i = 0; i < 32; ++i) visit(i / 8, i % 8);
}

// How far a value's token lies past the lane's first.
SENNIT_DEVICE constexpr int token_offset(int block, int e) { return 16 * block + e / 4 * 8 + e % 2; }

SENNIT_DEVICE void clear_tail(Block (&x)[4], int tokens) {
  if (tokens == 64) return;
  const int left = tokens - column_of(0);
  for_chunk([&](int i, int e) { x[i][e] = token_offset(i, e) < left ? x[i][e] : 0.0f; });
}

// A lane's share of ddt_bias and dA_log.
struct GateSums {
  float dt_bias[2];
  float a_log;
};

// The gate's parameters for a lane's two channels.
struct ChannelGate {
  float rate;
  float bias[2];

  // Channels from `size` on are padding.
  SENNIT_DEVICE ChannelGate(const Recurrence& in, int head, int warp, int size) {
    rate = in.a_log.data ? fast_exp(load_float(in.a_log.data, head, in.a_log.dtype)) : 1.0f;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int channel = head * size + min(16 * warp + row_of(2 * r), size - 1);
      bias[r] = in.dt_bias.data ? load_float(in.dt_bias.data, channel, in.dt_bias.dtype) : 0.0f;
    }
  }

  // A bound above the floor needs no test for it, which saves half of the instructions.
  static SENNIT_DEVICE bool above_floor(const Recurrence& in) {
    return in.gate == kBoundedGate && in.lower_bound >= kLogDecayFloor;
  }

  // Calls use(block, element, gate) for each value of g.
  template <class Use>
  SENNIT_DEVICE void for_gates(const Block (&g)[4], const Recurrence& in, Use use) const {
    if (in.gate == kGivenGate) {
      for_chunk([&](int i, int e) { use(i, e, plain_gate(g[i][e])); });
    } else if (in.gate == kUnboundedGate) {
      for_chunk([&](int i, int e) { use(i, e, unbounded_gate(g[i][e] + bias[own_row(e)], rate)); });
    } else {
      for_chunk([&](int i, int e) {
        use(i, e, apply_floor(bounded_gate(g[i][e] + bias[own_row(e)], rate, in.lower_bound)));
      });
    }
  }

  // Replaces g by the log decay, in bits.
  SENNIT_DEVICE void activate(Block (&g)[4], const Recurrence& in, int tokens) const {
    if (above_floor(in)) {
      const float steepness = -rate * kLog2E, bound = in.lower_bound * kLog2E;
      const float shift[2] = {steepness * bias[0], steepness * bias[1]};
      for_chunk([&](int i, int e) {
        g[i][e] = bound * fast_reciprocal(1.0f + fast_exp2(fmaf(g[i][e], steepness, shift[own_row(e)])));
      });
    } else {
      for_gates(g, in, [&](int i, int e, Gate gate) { g[i][e] = gate.log_decay * kLog2E; });
    }
    clear_tail(g, tokens);
  }

  // Replaces the gradient of the log decay (in nats) by that of g. Past the sequence's end g must be finite.
  SENNIT_DEVICE void differentiate(Block (&d)[4], const Block (&g)[4], const Recurrence& in, int tokens,
                                   GateSums& sums) const {
    clear_tail(d, tokens);
    if (above_floor(in)) {
      const float steepness = -rate * kLog2E, height = in.lower_bound * rate;
      for_chunk([&](int i, int e) {
        const float x = g[i][e] + bias[own_row(e)];
        const float tail = fast_exp2(fabsf(x) * steepness), large = fast_reciprocal(1.0f + tail);
        d[i][e] *= (height * tail) * (large * large);
        sums.dt_bias[own_row(e)] += d[i][e];
        if (tail != 0.0f) sums.a_log += d[i][e] * x;
      });
    } else {
      for_gates(g, in, [&](int i, int e, Gate gate) {
        sums.a_log += d[i][e] * gate.a_log_slope;
        d[i][e] *= gate.slope;
        sums.dt_bias[own_row(e)] += d[i][e];
      });
    }
  }
};

}  // namespace sennit::delta_rule
