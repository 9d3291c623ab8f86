// The gated delta rule's operands. q and k stay as the caller gave them, so they are exact, and results take the
// factors in fp32. Two chunks take turns in shared memory, so a warp prepares its step while the last is in use.
// The rare form has room for one, and replaces a step as soon as that has been used.
#pragma once

#include "delta_rule/portable/chunked/gdn_gates.cuh"
#include "delta_rule/precise/squares.cuh"
#include "primitives/grid.cuh"

namespace sennit::delta_rule::portable {

// Wider keys leave room for only one chunk.
SENNIT_DEVICE bool is_wide(const Recurrence& in) { return in.key_size > kMostKeys; }

template <int Blocks, class Keys>
struct GdnOperandSteps {
  static constexpr int kBlocks = Blocks;
  KeyTiles<Blocks> q;
  Keys k;
  StepSquares squares[kStepsInChunk];
  StepFactors factors;
  float decays[kStepsInChunk];

  SENNIT_DEVICE const auto& w() const { return k; }
  SENNIT_DEVICE void decay(Block& state, int step, int) const {
#pragma unroll
    for (int e = 0; e < 8; ++e) state[e] *= decays[step];
  }
};

template <int Blocks, class Keys>
class GdnPreparerOf {
 public:
  using Stage = GdnOperandSteps<Blocks, Keys>;
  static constexpr int kBlocks = Blocks, kStages = Blocks == 8 ? 2 : 1;

  struct Shared {
    Stage stages[kStages];
    TokenVector norms[2], level, step;

    SENNIT_DEVICE Stage& stage(int turn) { return stages[turn % kStages]; }
  };
  static_assert(sizeof(GdnFactors) <= kGdnFactorBytes);

  SENNIT_DEVICE GdnPreparerOf(const StripWalk& walk, Shared& shared)
      : in_(walk.in), shared_(shared), head_(walk.head), key_head_(head_ / in_.group), warp_(walk.warp) {
    gates_.start(in_, walk.chunk_at(0), head_);
  }

  // Forwards, `recorded` gets the step's part of the chunk's GdnFactors, unless it is null.
  template <bool Reverse, class Await>
  SENNIT_DEVICE void prepare(int turn, const Span& chunk, const Span& next, uint8_t* recorded, Await await_room) {
    Stage& stage = shared_.stage(turn);
    if (kStages == 1) await_room();
#pragma unroll
    for (int first = 0; first < 16 * Blocks; first += kMostKeys) {
      copy_step(stage.q, in_.q, chunk, first), copy_step(stage.k, in_.k, chunk, first);
    }
    copy_commit();
    prefetch(next);
    gates_.activate(in_, chunk), gates_.accumulate();
    if (tokens_in(next) > 0) gates_.fetch(in_, next, head_);
    copy_wait<0>();
    sync_warp();

    Block scores[2];
    find_scores(scores, stage);
    sync_warp();
    write_factors(stage, Reverse ? nullptr : reinterpret_cast<GdnFactors*>(recorded));
    sync_warp();
    weigh_scores(stage.squares[warp_], scores);
    sync_warp();
    stage.squares[warp_].finish();
    if (kStages == 2) await_room();  // for the next turn's stage
  }

 private:
  template <class Matrix>
  SENNIT_DEVICE void copy_step(Matrix& to, const TokenRows& rows, const Span& chunk, int first) const {
    const int row = lane_index() / 16, piece = first / 8 + lane_index() % 16, token = kStep * warp_ + row;
    const int left = 8 * piece < in_.key_size ? tokens_in(chunk) - token : 0;
    const uint16_t* from = row_start(rows, chunk, token, key_head_) + 8 * piece;
#pragma unroll
    for (int i = 0; i < kStep; i += 2, from += 2 * rows.token_stride) {
      copy_async(piece_address(to, warp_, row + i, piece), from, i < left);
    }
  }

  SENNIT_DEVICE void prefetch(const Span& chunk) const {
    const int token = kStep * warp_ + lane_index() / 2, channel = lane_index() % 2 * 64;
    if (token >= tokens_in(chunk) || channel >= in_.key_size) return;
    prefetch_line(row_start(in_.q, chunk, token, key_head_) + channel);
    prefetch_line(row_start(in_.k, chunk, token, key_head_) + channel);
  }

  // The step's q k^T and k k^T, each row times its norm's factor.
  SENNIT_DEVICE void find_scores(Block (&scores)[2], const Stage& stage) const {
    Block of_queries = {};
    fill(scores[0], 0.0f), fill(scores[1], 0.0f);
#pragma unroll
    for (int c = 0; c < Blocks; ++c) {
      if (ends_before(c, in_)) break;
      Fragment q, y;
      SplitBlock k;
      load(q, stage.q, warp_, c);
      load_parts<false>(k, stage.k, warp_, c, in_);
      multiply(scores[0], q, k.high), multiply(scores[1], k.high, k.high);
      load_right(y, stage.q, warp_, c), multiply(of_queries, q, y);
    }
#pragma unroll
    for (int keys = 0; keys < 2; ++keys) {
      float norms[2];
      diagonal(norms, keys ? scores[1] : of_queries);
      finish_norms(norms, shared_.norms[keys], in_, warp_);
#pragma unroll
      for (int e = 0; e < 8; ++e) scores[keys][e] *= (keys ? 1.0f : in_.scale) * norms[own_row(e)];
    }
  }

  // Every warp has the gates of the whole chunk, and eight of its lanes those of its step.
  SENNIT_DEVICE void write_factors(Stage& to, GdnFactors* recorded) const {
    const float before = shuffle(gates_.level[1], max(8 * warp_ - 1, 0)), start = warp_ > 0 ? before : 0.0f;
    const float end = shuffle(gates_.level[1], 8 * warp_ + 7);
    if (lane_index() / 8 != warp_) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int slot = column_slot(2 * lane_index()) + i;
      const float level = gates_.level[i], from_start = fast_exp2(level - start), k_norm = shared_.norms[1][slot];
      const float step = gates_.b[i].value * k_norm;
      shared_.level[slot] = level, shared_.step[slot] = step;
      to.factors.q_read[slot] = from_start * shared_.norms[0][slot] * in_.scale;
      to.factors.k_read[slot] = from_start * k_norm;
      to.factors.write[slot] = fast_exp2(end - level) * step;
      if (i == 1 && lane_index() % 8 == 7) to.decays[warp_] = from_start;
    }
    if (recorded) gates_.write(*recorded, shared_.norms, in_);
  }

  // Entries above the diagonal may overflow. Nothing reads them.
  SENNIT_DEVICE void weigh_scores(StepSquares& to, const Block (&scores)[2]) const {
    const auto levels = load_columns(shared_.level, warp_), steps = load_columns(shared_.step, warp_);
    float rows[2];
    load_row_values(rows, shared_.level, warp_);
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const float weight = fast_exp2(rows[own_row(e)] - levels.at[own_column(e)]) * steps.at[own_column(e)];
      to.set(e, scores[0][e] * weight, scores[1][e] * weight);
    }
  }

  const Recurrence& in_;
  Shared& shared_;
  int head_, key_head_, warp_;
  ScalarGates gates_;
};

using GdnPreparer = GdnPreparerOf<8, Tile[1]>;
using WideGdnPreparer = GdnPreparerOf<16, KeyTiles<16>[1]>;

}  // namespace sennit::delta_rule::portable
