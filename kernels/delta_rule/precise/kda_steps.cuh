// KDA's operands. A lane takes two channels of a step's tokens at a time, so every decay is a running product F.
//
// The scores are products of q F and k F with k / F. Where F would leave fp32's range, the columns from that token on
// take another round, in which F starts anew. That never happens while every a is at least -5.
#pragma once

#include "delta_rule/precise/squares.cuh"
#include "delta_rule/recurrence/inputs.cuh"

namespace sennit::delta_rule::portable {

struct KdaOperandSteps {
  static constexpr int kBlocks = 8;
  TurnedTile q, k[2], writes[2];
  StepSquares squares[kStepsInChunk];
  StepFactors factors;
  ChannelDecay decays[kStepsInChunk];

  SENNIT_DEVICE const auto& w() const { return writes; }
  SENNIT_DEVICE void decay(Block& state, int step, int block) const {
    weigh_columns(state, decays[step].across, block);
  }
  // There is room for one chunk only, so a warp replaces its step as soon as that has been used.
  SENNIT_DEVICE KdaOperandSteps& stage(int) { return *this; }
};

// What the forward leaves for the backward, which so needs no norms and no scores.
struct KdaStepRecord {
  TokenFactors tokens;
  StepSquares squares[kStepsInChunk];
};
static_assert(sizeof(KdaStepRecord) == kKdaFactorBytes && kKdaFactorBytes <= kKdaOperandBytes);

class KdaPreparer {
 public:
  using Shared = KdaOperandSteps;
  static constexpr int kBlocks = Shared::kBlocks;

  SENNIT_DEVICE KdaPreparer(const StripWalk& walk, Shared& shared)
      : in_(walk.in), to_(shared), head_(walk.head), key_head_(head_ / in_.group), warp_(walk.warp) {
    rate_ = fast_exp(load_or_zero(in_.a_log, head_));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int channel = first_channel(i / 2) + (i % 2 ^ swaps());
      bias_[i / 2][i % 2] = channel < in_.key_size ? load_or_zero(in_.dt_bias, head_ * in_.key_size + channel) : 0.0f;
    }
    fetch(walk.chunk_at(0), 0);
  }

  // Forwards, `recorded` gets the step's part of a KdaStepRecord, unless it is null. Backwards it has that.
  template <bool Reverse, class Await>
  SENNIT_DEVICE void prepare(int, const Span& chunk, const Span& next, uint8_t* recorded, Await await_room) {
    KdaStepRecord* record = reinterpret_cast<KdaStepRecord*>(recorded);
    Reverse ? replay(chunk, next, *record, await_room) : find(chunk, next, record, await_room);
  }

 private:
  // F starts at kLift, which the tokens' factors take out again. 16 tokens at a = -5 leave it above kLeast.
  static constexpr float kLift = 0x1p32f, kLeast = 0x1p-84f;

  // Past the sequence's end q and k are 0, and the decay is 1.
  struct Channels {
    uint32_t q[kStep];
    float k[2][kStep], decay[2][kStep];
  };

  static SENNIT_DEVICE int first_channel(int half) { return 64 * half + 2 * lane_index(); }
  // These lanes take their second channel first, so that a warp's stores meet in no bank.
  static SENNIT_DEVICE int swaps() { return lane_index() / 4 % 2; }
  static SENNIT_DEVICE float unpaired(uint32_t pair, int i) { return i ? high_bf16(pair) : low_bf16(pair); }

  template <class Await>
  SENNIT_DEVICE void find(const Span& chunk, const Span& next, KdaStepRecord* record, Await await_room) {
    const int token = lane_index() % kStep;
    const bool present = token < tokens_in(chunk) - kStep * warp_;
    Element beta;
    if (present) beta.fetch(in_.beta.data, index_of(in_.beta, chunk, head_, token), in_.beta.dtype);
    Block scores[2] = {};
    float squares[2 * kStep] = {};
    for_halves(chunk, next, await_room, [&](const Channels& x, int half) {
#pragma unroll
      for (int n = 0; n < 4 * kStep; ++n) {
        const float entry = n / 2 < kStep ? unpaired(x.q[n / 2 % kStep], n % 2) : x.k[n % 2][n / 2 % kStep];
        squares[n / 2] = fmaf(entry, entry, squares[n / 2]);
      }
      find_scores(scores, x, half);
    });
    // The first half of the lanes get the norms of q, and the second those of k.
    const float sum = sum_each(squares), norm = in_.normalize ? inverse_norm(sum) : 1.0f;
    const Activation b = present ? activate_beta(beta.value(in_.beta.dtype), in_.beta_ceiling) : Activation{};
    write_factors(norm, b.value);
    sync_warp();
    weigh_scores(scores);
    sync_warp();
    to_.squares[warp_].finish();
    if (!record) return;
    TokenFactors& tokens = record->tokens;
    norms_in(tokens)[slot()] = norm;
    if (lane_index() < kStep) tokens.b[slot()] = b.value, tokens.beta_slope[slot()] = b.slope;
    sync_warp();
    for_pieces(record->squares[warp_], [](Quad& shared, Quad& recorded) { recorded = shared; });
  }

  template <class Await>
  SENNIT_DEVICE void replay(const Span& chunk, const Span& next, KdaStepRecord& record, Await await_room) {
    const float norm = norms_in(record.tokens)[slot()], b = record.tokens.b[slot()];
    const auto copy_squares = [&] {
      await_room();
      for_pieces(record.squares[warp_], [](Quad& to, Quad& from) { copy_async(shared_address(&to), &from); });
      copy_commit();
    };
    for_halves(chunk, next, copy_squares, [&](const Channels& x, int half) { write_round<false>(x, half, 0); });
    write_factors(norm, b);
    copy_wait<0>();
  }

  static SENNIT_DEVICE float* norms_in(TokenFactors& x) { return lane_index() < kStep ? x.q_norm : x.k_norm; }
  SENNIT_DEVICE int slot() const { return column_slot(kStep * warp_ + lane_index() % kStep); }

  template <class Visit>
  SENNIT_DEVICE void for_pieces(StepSquares& recorded, Visit visit) const {
#pragma unroll
    for (int first = 0; first < int(sizeof recorded / sizeof(Quad)); first += 32) {
      const int i = first + lane_index();
      visit(reinterpret_cast<Quad*>(&to_.squares[warp_])[i], reinterpret_cast<Quad*>(&recorded)[i]);
    }
  }

  // Leaves Qs, Ks and Ws, 64 channels at a time. `write_reads` makes the first two.
  template <class Await, class WriteReads>
  SENNIT_DEVICE void for_halves(const Span& chunk, const Span& next, Await await_room, WriteReads write_reads) {
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      Channels x;
      activate(x, tokens_in(chunk) - kStep * warp_, half);
      fetch(half ? next : chunk, 1 - half);
      if (half == 0) await_room();
      write_reads(x, half);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float w[kStep], to_end = 1.0f;
#pragma unroll
        for (int t = kStep - 1; t >= 0; --t) w[t] = x.k[i][t] * to_end, to_end *= x.decay[i][t];
        const int channel = first_channel(half) + (i ^ swaps());
        store_channel<2>(to_.writes, channel, w);
        to_.decays[warp_].across[column_slot(channel)] = to_end;
      }
    }
  }

  SENNIT_DEVICE int64_t index_of(const TokenRows& rows, const Span& chunk, int head, int token = 0) const {
    return row_index(rows, chunk.batch, chunk.start + kStep * warp_ + token, head);
  }

  SENNIT_DEVICE void fetch(const Span& chunk, int half) {
    const int channel = first_channel(half), tokens = channel < in_.key_size ? tokens_in(chunk) - kStep * warp_ : 0;
    const auto read = [&](uint32_t (&words)[kStep], const TokenRows& rows, int head, int bytes, int word) {
      const uint8_t* from = static_cast<const uint8_t*>(rows.data) + (index_of(rows, chunk, head) + channel) * bytes;
#pragma unroll
      for (int t = 0; t < kStep; ++t, from += rows.token_stride * bytes) {
        words[t] = t < tokens ? reinterpret_cast<const uint32_t*>(from)[word] : 0;
      }
    };
    const bool wide = in_.g.dtype == kFloat32;
    read(q_, in_.q, key_head_, 2, 0), read(k_, in_.k, key_head_, 2, 0), read(g_[0], in_.g, head_, wide ? 4 : 2, 0);
    if (wide) read(g_[1], in_.g, head_, 4, 1);
  }

  SENNIT_DEVICE void activate(Channels& x, int tokens, int half) const {
    const uint32_t order = swaps() ? 0x1032 : 0x3210;
    float g[2 * kStep], bias[2 * kStep];
    const auto for_entries = [](auto visit) {
#pragma unroll
      for (int n = 0; n < 2 * kStep; ++n) visit(n, n / 2, n % 2);
    };
    const auto pair = [&](int t) { return permute_bytes(g_[0][t], 0, order); };
    if (in_.g.dtype == kFloat32) {
      for_entries([&](int n, int t, int i) { g[n] = bits_float(swaps() ? g_[1 - i][t] : g_[i][t]); });
    } else if (in_.g.dtype == kBFloat16) {
      for_entries([&](int n, int t, int i) { g[n] = unpaired(pair(t), i); });
    } else {
      for_entries([&](int n, int t, int i) { g[n] = i ? high_fp16(pair(t)) : low_fp16(pair(t)); });
    }
    for_entries([&](int n, int, int i) { bias[n] = half ? bias_[1][i] : bias_[0][i]; });
    Gate gates[2 * kStep];
    activate_gates(gates, in_, g, bias, rate_);
    for_entries([&](int n, int t, int i) {
      x.decay[i][t] = t < tokens ? fast_exp(gates[n].log_decay) : 1.0f;
      if (i == 0) x.q[t] = permute_bytes(q_[t], 0, order);
    });
    for_entries([&](int, int t, int i) { x.k[i][t] = unpaired(permute_bytes(k_[t], 0, order), i); });
  }

  template <int Parts>
  SENNIT_DEVICE void store_channel(TurnedTile* parts, int channel, float (&x)[kStep]) const {
#pragma unroll
    for (int part = 0; part < Parts; ++part) shed_row(parts[part].blocks[warp_][channel / 16], channel % 16, x);
  }

  // Stores q F and k F, for an F that starts before token `first`, and for the scores k / F in the place of Ws. Returns
  // the first token at which F is too small for those.
  template <bool ForScores>
  SENNIT_DEVICE int write_round(const Channels& x, int half, int first) const {
    float F[2][kStep];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float q[kStep], k[kStep], w[kStep], product = kLift;
#pragma unroll
      for (int t = 0; t < kStep; ++t) {
        F[i][t] = product = t < first ? product : product * x.decay[i][t];
        q[t] = unpaired(x.q[t], i) * product, k[t] = x.k[i][t] * product;
        w[t] = x.k[i][t] * fast_reciprocal(product);
      }
      const int channel = first_channel(half) + (i ^ swaps());
      store_channel<1>(&to_.q, channel, q), store_channel<2>(to_.k, channel, k);
      if (ForScores) store_channel<2>(to_.writes, channel, w);
    }
    if (!ForScores) return kStep;
    const auto too_small = [&](int t) { return ballot(fminf(F[0][t], F[1][t]) < kLeast) != 0; };
    int end = kStep;
    if (too_small(kStep - 1)) {
#pragma unroll
      for (int t = 0; t < kStep; ++t) end -= too_small(t);
    }
    return end;
  }

  // Adds these channels' share of columns `first` to before `end`. The others may have overflowed.
  SENNIT_DEVICE void add_scores(Block (&scores)[2], int half, int first, int end) const {
    Block sums[2] = {};
#pragma unroll
    for (int c = 4 * half; c < 4 * half + 4; ++c) {
      SplitBlock k, w;
      Fragment q;
      load_transposed(q, to_.q.blocks[warp_][c]);
      load_transposed(k.high, to_.k[0].blocks[warp_][c]), load_transposed(k.low, to_.k[1].blocks[warp_][c]);
      load_right(w.high, to_.writes[0], warp_, c), load_right(w.low, to_.writes[1], warp_, c);
      multiply(sums[0], q, w.low), multiply(sums[0], q, w.high), multiply(sums[1], k, w);
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      if (column_of(e) >= first && column_of(e) < end) scores[0][e] += sums[0][e], scores[1][e] += sums[1][e];
    }
  }

  // After several rounds, one more brings back the first's Qs and Ks.
  SENNIT_DEVICE void find_scores(Block (&scores)[2], const Channels& x, int half) const {
#pragma unroll 1
    for (int first = 0;;) {
      const int end = write_round<true>(x, half, first % kStep);
      if (first == kStep) break;
      sync_warp();
      add_scores(scores, half, first, end);
      sync_warp();
      if (end - first == kStep) break;
      first = end;
    }
  }

  // Lane n gets the sum of x[n] over the warp.
  static SENNIT_DEVICE float sum_each(float (&x)[32]) {
#pragma unroll
    for (int level = 0; level < 5; ++level) {
      const int bit = 16 >> level;
      const bool upper = lane_index() & bit;
#pragma unroll
      for (int n = 0; n < 16; ++n) {
        if (n < bit) x[n] = (upper ? x[n + bit] : x[n]) + shuffle_xor(upper ? x[n] : x[n + bit], bit);
      }
    }
    return x[0];
  }

  SENNIT_DEVICE void write_factors(float norm, float b) const {
    StepFactors& to = to_.factors;
    if (lane_index() < kStep) {
      to.q_read[slot()] = norm * in_.scale * (1.0f / kLift);
    } else {
      to.k_read[slot()] = norm * (1.0f / kLift), to.write[slot()] = b * norm;
    }
  }

  SENNIT_DEVICE void weigh_scores(const Block (&scores)[2]) const {
    float q_read[2], k_read[2];
    load_row_values(q_read, to_.factors.q_read, warp_), load_row_values(k_read, to_.factors.k_read, warp_);
    const auto write = load_columns(to_.factors.write, warp_);
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const float step = write.at[own_column(e)] * kLift;
      to_.squares[warp_].set(e, scores[0][e] * (q_read[own_row(e)] * step), scores[1][e] * (k_read[own_row(e)] * step));
    }
  }

  const Recurrence& in_;
  Shared& to_;
  int head_, key_head_, warp_;
  float rate_, bias_[2][2];
  uint32_t q_[kStep], k_[kStep], g_[2][kStep] = {};  // of the half that comes next
};

}  // namespace sennit::delta_rule::portable
