// One warp turns a chunk's g and beta into the factors of its tokens, with two neighbouring tokens in each lane.
#pragma once

#include "delta_rule/portable/chunked/prepare.cuh"

namespace sennit::delta_rule::portable {

struct ScalarGates {
  TokenPair g, beta;
  Gate gates[2] = {};
  float b[2] = {}, fall[2] = {}, level[2] = {};  // the last two in bits: a token's log decay, and G

  // For a chunk that has tokens.
  SENNIT_DEVICE void fetch(const Recurrence& in, const Span& chunk, int head) {
    g.fetch(in.g, chunk.batch, chunk.start, tokens_in(chunk), head);
    beta.fetch(in.beta, chunk.batch, chunk.start, tokens_in(chunk), head);
  }

  SENNIT_DEVICE void activate(TokenFactors& to, const Recurrence& in, const Span& chunk, int head) {
    const float rate = fast_exp(load_or_zero(in.a_log, head)), bias = load_or_zero(in.dt_bias, head);
    activate_gates(gates, in, {g.raw[0].value(in.g.dtype), g.raw[1].value(in.g.dtype)}, {bias, bias}, rate);
    for (int i = 0; i < 2; ++i) gates[i] = 2 * lane_index() + i < tokens_in(chunk) ? gates[i] : Gate{};
    for (int i = 0; i < 2; ++i) fall[i] = gates[i].log_decay * kLog2E;
    activate_steps(b, to, beta, in, chunk);
  }

  // Writes all that activate() has not.
  SENNIT_DEVICE void write(GdnFactors& to, const TokenVector (&norms)[2], const Recurrence& in) {
    const float both = fall[0] + fall[1], before = sum_before_lane(both);
    level[0] = before + fall[0], level[1] = before + both;
    const float last = shuffle(level[1], 31);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int slot = column_slot(2 * lane_index()) + i;
      const float q_norm = norms[0][slot], k_norm = norms[1][slot], from_start = fast_exp2(level[i]);
      to.level[slot] = level[i];
      to.rows.q_read[slot] = from_start * q_norm * in.scale;
      to.rows.k_read[slot] = from_start * k_norm;
      to.rows.write[slot] = fast_exp2(last - level[i]) * b[i] * k_norm;
      to.tokens.q_norm[slot] = q_norm, to.tokens.k_norm[slot] = k_norm;
      to.gate_slope[slot] = gates[i].slope, to.a_log_slope[slot] = gates[i].a_log_slope;
    }
    if (lane_index() == 0) to.rows.decay = fast_exp2(last);
  }
};

}  // namespace sennit::delta_rule::portable
