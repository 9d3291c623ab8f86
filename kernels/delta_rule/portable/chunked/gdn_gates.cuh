// One warp turns a chunk's g and beta into the factors of its tokens, with two neighbouring tokens in each lane.
#pragma once

#include "delta_rule/portable/chunked/prepare.cuh"

namespace sennit::delta_rule::portable {

struct ScalarGates {
  TokenPair g, beta;
  float rate, bias;  // exp(A_log) and dt_bias
  Gate gates[2] = {};
  Activation b[2] = {};
  float fall[2] = {}, level[2] = {}, last = 0.0f;  // in bits: a token's log decay, G, and the G of the chunk's end

  // Both are for a chunk that has tokens. The first is for a head's first.
  SENNIT_DEVICE void start(const Recurrence& in, const Span& chunk, int head) {
    fetch(in, chunk, head);
    rate = fast_exp(load_or_zero(in.a_log, head)), bias = load_or_zero(in.dt_bias, head);
  }
  SENNIT_DEVICE void fetch(const Recurrence& in, const Span& chunk, int head) {
    g.fetch(in.g, chunk.batch, chunk.start, tokens_in(chunk), head);
    beta.fetch(in.beta, chunk.batch, chunk.start, tokens_in(chunk), head);
  }

  SENNIT_DEVICE void activate(const Recurrence& in, const Span& chunk) {
    activate_gates(gates, in, {g.raw[0].value(in.g.dtype), g.raw[1].value(in.g.dtype)}, {bias, bias}, rate);
    for (int i = 0; i < 2; ++i) gates[i] = 2 * lane_index() + i < tokens_in(chunk) ? gates[i] : Gate{};
    for (int i = 0; i < 2; ++i) fall[i] = gates[i].log_decay * kLog2E;
    activate_steps(b, beta, in, chunk);
  }

  SENNIT_DEVICE void accumulate() {
    const float both = fall[0] + fall[1], before = sum_before_lane(both);
    level[0] = before + fall[0], level[1] = before + both, last = shuffle(level[1], 31);
  }

  // Writes the lane's tokens.
  SENNIT_DEVICE void write(GdnFactors& to, const TokenVector (&norms)[2], const Recurrence& in) const {
    record_steps(to.tokens, b);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int slot = column_slot(2 * lane_index()) + i;
      const float q_norm = norms[0][slot], k_norm = norms[1][slot], from_start = fast_exp2(level[i]);
      to.level[slot] = level[i];
      to.rows.q_read[slot] = from_start * q_norm * in.scale;
      to.rows.k_read[slot] = from_start * k_norm;
      to.rows.write[slot] = fast_exp2(last - level[i]) * b[i].value * k_norm;
      to.tokens.q_norm[slot] = q_norm, to.tokens.k_norm[slot] = k_norm;
      to.gate_slope[slot] = gates[i].slope, to.a_log_slope[slot] = gates[i].a_log_slope;
    }
    if (lane_index() == 0) write_floats(&to.rows.decay, {fast_exp2(last), 0.0f, 0.0f, 0.0f});
    if (lane_index() < 28) to.zeros[lane_index()] = 0.0f;
  }
};

}  // namespace sennit::delta_rule::portable
