// KDA's operands, one step at a time. Every decay is a running product of factors in [0, 1], so one method serves any
// gate. Ks and Ws are split, and the scores are found with plain multiply-adds.
#pragma once

#include "delta_rule/precise/squares.cuh"
#include "delta_rule/recurrence/inputs.cuh"

namespace sennit::delta_rule::portable {

struct KdaOperandStep {
  TurnedRows<1> q, k[2], writes[2];
  StepSquares squares[1];
  ChannelDecay channels;

  SENNIT_DEVICE const auto& w() const { return writes; }
  SENNIT_DEVICE void weigh_q(Block&, int) const {}
  SENNIT_DEVICE void weigh_k(Block&, int) const {}
  SENNIT_DEVICE void weigh_w(Block&, int) const {}
  SENNIT_DEVICE void decay(Block& state, int, int block) const { weigh_columns(state, channels.across, block); }
};

class KdaPreparer {
 public:
  static constexpr int kSteps = 1;
  using Stage = KdaOperandStep;
  // Past the sequence's end q, k and b are 0, and the decay is 1.
  struct alignas(16) Scratch {
    float q[kStep][kMostKeys], k[kStep][kMostKeys], decay[kStep][kMostKeys];
    float b[kStep];
  };
  static_assert(sizeof(TokenFactors) <= kFactorBytes && kPreparers == kMostKeys);

  SENNIT_DEVICE KdaPreparer(const StripWalk& walk, Scratch& scratch, const Steps& first)
      : in_(walk.in), scratch_(scratch), head_(walk.head), warp_(walk.warp) {
    rate_ = fast_exp(load_or_zero(in_.a_log, head_));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      bias_[i] = channel() < in_.key_size ? load_or_zero(in_.dt_bias, head_ * in_.key_size + channel() + i) : 0.0f;
    }
    fetch(first);
  }

  // `recorded` gets the step's part of the chunk's TokenFactors, unless it is null.
  SENNIT_DEVICE void prepare(Stage& stage, const Steps& now, const Steps& next, uint8_t* recorded) {
#pragma unroll
    for (int half = 0; half < 2; ++half) activate(now, half, reinterpret_cast<TokenFactors*>(recorded));
    fetch(next);
    sync_preparers();
    find_scores(stage.squares[0]);
    sync_preparers();
    if (warp_ == 0) stage.squares[0].finish();
    write_operands(stage);
  }

 private:
  struct Fetched {
    Run<8> q, k, g;
    Element beta;
  };

  // A thread reads 8 channels of one token in each half of a step.
  static SENNIT_DEVICE int channel() { return thread_index() % 16 * 8; }
  static SENNIT_DEVICE int token(int half) { return thread_index() / 16 + 8 * half; }

  SENNIT_DEVICE void fetch(const Steps& steps) {
    const Span& chunk = steps.chunk;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Fetched& raw = raw_[half] = {};
      const int at = chunk.start + kStep * steps.first + token(half), key_head = head_ / in_.group;
      if (at >= chunk.end) continue;
      raw.beta.fetch(in_.beta.data, row_index(in_.beta, chunk.batch, at, head_), in_.beta.dtype);
      if (channel() >= in_.key_size) continue;
      raw.q.fetch(in_.q.data, row_index(in_.q, chunk.batch, at, key_head) + channel(), kBFloat16);
      raw.k.fetch(in_.k.data, row_index(in_.k, chunk.batch, at, key_head) + channel(), kBFloat16);
      raw.g.fetch(in_.g.data, row_index(in_.g, chunk.batch, at, head_) + channel(), in_.g.dtype);
    }
  }

  SENNIT_DEVICE float norm_of(const float (&x)[8]) const {
    return in_.normalize ? inverse_norm(sum_lanes<1, 16>(dot(x, x))) : 1.0f;
  }

  SENNIT_DEVICE void activate(const Steps& steps, int half, TokenFactors* recorded) const {
    const Fetched& raw = raw_[half];
    const int t = token(half), in_chunk = kStep * steps.first + t;
    const bool present = in_chunk < tokens_in(steps.chunk);
    float q[8], k[8], g[8], decay[8];
    raw.q.unpack(q, kBFloat16), raw.k.unpack(k, kBFloat16), raw.g.unpack(g, in_.g.dtype);
    const float q_norm = norm_of(q), k_norm = norm_of(k);
    Gate gates[8];
    activate_gates(gates, in_, g, bias_, rate_);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      q[i] *= q_norm * in_.scale, k[i] *= k_norm;
      decay[i] = present ? fast_exp(gates[i].log_decay) : 1.0f;
    }
    write_floats(&scratch_.q[t][channel()], q);
    write_floats(&scratch_.k[t][channel()], k);
    write_floats(&scratch_.decay[t][channel()], decay);
    if (channel() != 0) return;
    const Activation b = present ? activate_beta(raw.beta.value(in_.beta.dtype), in_.beta_ceiling) : Activation{};
    scratch_.b[t] = b.value;
    if (!recorded) return;
    const int slot = column_slot(in_chunk);
    recorded->q_norm[slot] = q_norm, recorded->k_norm[slot] = k_norm;
    recorded->b[slot] = b.value, recorded->beta_slope[slot] = b.slope;
  }

  // The 8 channels that a thread takes of the scores.
  static SENNIT_DEVICE void read_channels(float (&x)[8], const float* row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Quad quad = reinterpret_cast<const Quad*>(row)[thread_index() % 16 + 16 * half];
#pragma unroll
      for (int i = 0; i < 4; ++i) x[4 * half + i] = quad.at[i];
    }
  }

  // Sixteen threads go down column j from the diagonal, and then down column 15 - j, which makes 17 entries for any j.
  // Even threads end with those of P, and odd ones with those of A.
  SENNIT_DEVICE void find_scores(StepSquares& to) const {
    const int pair = thread_index() / 16;
    const bool odd = thread_index() % 2;
    const auto row = [&](int n) { return pair + n < kStep ? pair + n : n - 1; };
    const auto column = [&](int n) { return pair + n < kStep ? pair : kStep - 1 - pair; };
    float w[8] = {}, sums[kStep + 1];
#pragma unroll
    for (int n = 0; n <= kStep; ++n) {
      const int i = row(n), j = column(n);
      float q[8], k[8], decay[8];
      read_channels(q, scratch_.q[i]), read_channels(k, scratch_.k[i]), read_channels(decay, scratch_.decay[i]);
#pragma unroll
      for (int c = 0; c < 8; ++c) w[c] = i == j ? k[c] : w[c] * decay[c];
      const float read = dot(q, w), recalled = dot(k, w);
      sums[n] = scratch_.b[j] * sum_lanes<2, 16>((odd ? recalled : read) + shuffle_xor(odd ? read : recalled, 1));
    }
    if (thread_index() % 16 >= 2) return;
#pragma unroll
    for (int n = 0; n <= kStep; ++n) (odd ? to.inverse : to.scores).entries[row(n)][column(n)] = sums[n];
  }

  // A thread takes a channel.
  SENNIT_DEVICE void write_operands(Stage& to) const {
    const int c = thread_index();
    float q[kStep], k[kStep], w[kStep], from_start = 1.0f, to_end = 1.0f;
#pragma unroll
    for (int t = 0; t < kStep; ++t) {
      const int back = kStep - 1 - t;
      from_start *= scratch_.decay[t][c];
      q[t] = scratch_.q[t][c] * from_start, k[t] = scratch_.k[t][c] * from_start;
      w[back] = scratch_.k[back][c] * scratch_.b[back] * to_end;
      to_end *= scratch_.decay[back][c];
    }
    to.channels.across[column_slot(c)] = from_start;
    shed_row(to.q.blocks[0][c / 16], c % 16, q);
    for (auto& part : to.k) shed_row(part.blocks[0][c / 16], c % 16, k);
    for (auto& part : to.writes) shed_row(part.blocks[0][c / 16], c % 16, w);
  }

  const Recurrence& in_;
  Scratch& scratch_;
  int head_, warp_;
  float rate_, bias_[8];
  Fetched raw_[2];
};

}  // namespace sennit::delta_rule::portable
