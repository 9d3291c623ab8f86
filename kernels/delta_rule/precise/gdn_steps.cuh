// The gated delta rule's operands. q and k stay as the caller gave them, so they are exact, and results take the
// factors in fp32. A whole chunk is prepared at once, with a step for each warp.
#pragma once

#include "delta_rule/portable/chunked/gdn_gates.cuh"
#include "delta_rule/precise/squares.cuh"
#include "primitives/grid.cuh"

namespace sennit::delta_rule::portable {

struct GdnOperandSteps {
  Tile q, k[1];
  StepSquares squares[kStepsInChunk];
  TokenVector q_read, k_read, write;  // as RowFactors has them, but from each step's start and to its end
  float decays[kStepsInChunk];

  SENNIT_DEVICE const auto& w() const { return k; }
  SENNIT_DEVICE void weigh_q(Block& x, int step) const { weigh_columns(x, q_read, step); }
  SENNIT_DEVICE void weigh_k(Block& x, int step) const { weigh_columns(x, k_read, step); }
  SENNIT_DEVICE void weigh_w(Block& x, int step) const { weigh_columns(x, write, step); }
  SENNIT_DEVICE void decay(Block& state, int step, int) const {
#pragma unroll
    for (int e = 0; e < 8; ++e) state[e] *= decays[step];
  }
};

class GdnPreparer {
 public:
  static constexpr int kSteps = kStepsInChunk;
  using Stage = GdnOperandSteps;
  struct Scratch {
    GdnFactors factors;
    TokenVector norms[2];
  };
  static_assert(sizeof(GdnFactors) <= kFactorBytes);

  SENNIT_DEVICE GdnPreparer(const StripWalk& walk, Scratch& scratch, const Steps& first)
      : in_(walk.in), scratch_(scratch), head_(walk.head), warp_(walk.warp) {
    if (warp_ == 0) gates_.fetch(in_, first.chunk, head_);
  }

  // `recorded` gets the chunk's GdnFactors, unless it is null.
  SENNIT_DEVICE void prepare(Stage& stage, const Steps& now, const Steps& next, uint8_t* recorded) {
    const int key_head = head_ / in_.group;
    copy_tile<kPreparers>(stage.q, in_.q, now.chunk, key_head, in_.key_size);
    copy_tile<kPreparers>(stage.k[0], in_.k, now.chunk, key_head, in_.key_size);
    copy_commit();
    prefetch(next.chunk, key_head);
    if (warp_ == 0) {
      gates_.activate(scratch_.factors.tokens, in_, now.chunk, head_);
      if (tokens_in(next.chunk) > 0) gates_.fetch(in_, next.chunk, head_);
    }
    copy_wait<0>();
    sync_preparers();

    Block scores[2];
    find_scores(scores[0], stage, 0, in_.scale);
    find_scores(scores[1], stage, 1, 1.0f);
    sync_preparers();
    if (warp_ == 0) gates_.write(scratch_.factors, scratch_.norms, in_);
    sync_preparers();

    weigh_scores(stage.squares[warp_], scores);
    write_step_factors(stage);
    sync_warp();
    stage.squares[warp_].finish();
    if (recorded) record(recorded);
  }

 private:
  SENNIT_DEVICE void prefetch(const Span& chunk, int key_head) const {
    const int token = thread_index() / 2, channel = thread_index() % 2 * 64;
    if (token >= tokens_in(chunk) || channel >= in_.key_size) return;
    prefetch_line(row_start(in_.q, chunk, token, key_head) + channel);
    prefetch_line(row_start(in_.k, chunk, token, key_head) + channel);
  }

  // The step's q k^T or k k^T, each row times its norm's factor and `scale`.
  SENNIT_DEVICE void find_scores(Block& scores, const Stage& stage, int keys, float scale) const {
    Fragment rows[8], y;
    float norms[2];
    load_with_norms(rows, norms, scratch_.norms[keys], keys ? stage.k[0] : stage.q, in_, warp_);
    fill(scores, 0.0f);
#pragma unroll
    for (int c = 0; c < 8; ++c) load_right(y, stage.k[0], warp_, c), multiply(scores, rows[c], y);
#pragma unroll
    for (int e = 0; e < 8; ++e) scores[e] *= scale * norms[own_row(e)];
  }

  // Entries above the diagonal may overflow. Nothing reads them.
  SENNIT_DEVICE void weigh_scores(StepSquares& to, const Block (&scores)[2]) const {
    const GdnFactors& factors = scratch_.factors;
    const auto levels = load_columns(factors.level, warp_), b = load_columns(factors.tokens.b, warp_);
    const auto norms = load_columns(factors.tokens.k_norm, warp_);
    float rows[2];
    load_row_values(rows, factors.level, warp_);
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const int column = own_column(e);
      const float weight = fast_exp2(rows[own_row(e)] - levels.at[column]) * b.at[column] * norms.at[column];
      to.scores.entries[row_of(e)][column_of(e)] = scores[0][e] * weight;
      to.inverse.entries[row_of(e)][column_of(e)] = scores[1][e] * weight;
    }
  }

  // A step's last token keeps its place under column_slot().
  SENNIT_DEVICE void write_step_factors(Stage& to) const {
    if (lane_index() >= kStep) return;
    const GdnFactors& factors = scratch_.factors;
    const int first = kStep * warp_, slot = first + lane_index();
    const float start = first > 0 ? factors.level[first - 1] : 0.0f, end = factors.level[first + kStep - 1];
    const float from_start = fast_exp2(factors.level[slot] - start), k_norm = factors.tokens.k_norm[slot];
    to.q_read[slot] = from_start * factors.tokens.q_norm[slot] * in_.scale;
    to.k_read[slot] = from_start * k_norm;
    to.write[slot] = fast_exp2(end - factors.level[slot]) * factors.tokens.b[slot] * k_norm;
    if (lane_index() == kStep - 1) to.decays[warp_] = from_start;
  }

  SENNIT_DEVICE void record(uint8_t* to) const {
    for (int i = thread_index(); i < int(sizeof(GdnFactors) / sizeof(Quad)); i += kPreparers) {
      reinterpret_cast<Quad*>(to)[i] = reinterpret_cast<const Quad*>(&scratch_.factors)[i];
    }
  }

  const Recurrence& in_;
  Scratch& scratch_;
  int head_, warp_;
  ScalarGates gates_;
};

}  // namespace sennit::delta_rule::portable
