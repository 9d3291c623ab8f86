// How the gradient kernels of both rules start and end. A block takes one chunk of a key head, and visits its value
// heads in order. Each warp owns 16 channels, which are the rows of its blocks, with the tokens as columns.
#pragma once

#include "delta_rule/portable/chunked/records.cuh"

namespace sennit::delta_rule::portable {

// A trail says where the scans left their records of a chunk. For a value head it has factors<Factors>(head),
// history(head) and d_states(head). The next head's history starts history_gap() bytes after this one's last strip.

// What a strip of values adds to the products.
struct StripInputs {
  StoredBlock rows[2][4];  // dO and dV, with tokens as rows
  StripHistory history;
  StripState d_state;
};

// All that sums over the values.
struct ValueProducts {
  Block read[4] = {}, recalled[4] = {}, written[4] = {};  // S dO^T, S dV^T and Z E^T
  Block through = {};                                     // S Z^T, of which only the diagonal counts
  Block squares[Dealt::kTurns] = {};                      // of dO E^T and dV E^T

  SENNIT_DEVICE void add(const StripInputs& strip, int warp) {
    Fragment S, Z, x, y;
    load_transposed(S, strip.history.state.blocks[warp]);
    load_transposed(Z, strip.d_state.blocks[warp]);
    multiply(through, S, Z);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      load_right(y, strip.rows[0][i]), multiply(read[i], S, y);
      load_right(y, strip.rows[1][i]), multiply(recalled[i], S, y);
      load_right_transposed(y, strip.history.errors[i]), multiply(written[i], Z, y);
    }
#pragma unroll
    for (int turn = 0; turn < Dealt::kTurns; ++turn) {
      const Dealt at(warp, turn);
      if (turn == Dealt::kTurns - 1 && !at.exists()) continue;
      load(x, strip.rows[at.keys][at.i]), load_right_transposed(y, strip.history.errors[at.j]);
      multiply(squares[turn], x, y);
    }
  }
};

// Strips pass through a ring, which runs on from one value head into the next.
constexpr int kRingStages = 3;
using StripRing = StripInputs[kRingStages];
static_assert(kLeastHeadSize / 16 >= kRingStages, "what is copied along with a head's first strip lands by its last");

class StripFeed {
 public:
  template <class Trail>
  SENNIT_DEVICE StripFeed(StripRing& ring, const ChunkedGradientParams& p, const Span& chunk, const Trail& trail,
                          int head, int heads)
      : ring_(ring), strips_(count_strips(p.inputs)), left_(strips_ * heads), gap_(trail.history_gap()) {
    const int thread = thread_index(), keys = thread / 128, token = thread % 128 / 2, half = thread % 2;
    const TokenRows& rows = keys ? p.dv : p.d_o;
    history_ = trail.history(head);
    d_state_ = trail.d_states(head);
    row_ = row_start(rows, chunk, token, head) + 8 * half;
    head_stride_ = rows.head_stride;
    values_ = token < tokens_in(chunk) ? p.inputs.value_size - 8 * half : 0;
    piece_ = shared_address(&ring[0].rows[keys][token / 16].pairs[token / 8 % 2 + 2 * half][token % 8 * 4]);
#pragma unroll
    for (int stage = 0; stage < kRingStages - 1; ++stage) load(stage);
  }

  // Sums over the next head's values. `load_more` may copy to what the block read for the head before.
  template <class LoadMore>
  SENNIT_DEVICE void sum_head(ValueProducts& products, int warp, LoadMore load_more) {
#pragma unroll 1
    for (int strip = 0; strip < strips_; ++strip) {
      copy_wait<kRingStages - 2>();
      sync_block();
      if (strip == 0) load_more();
      load(stage_ == 0 ? kRingStages - 1 : stage_ - 1);
      products.add(ring_[stage_], warp);
      stage_ = stage_ == kRingStages - 1 ? 0 : stage_ + 1;
    }
  }

 private:
  static SENNIT_DEVICE const StripHistory* skip(const StripHistory* history, int64_t bytes) {
    return reinterpret_cast<const StripHistory*>(reinterpret_cast<const uint8_t*>(history) + bytes);
  }

  SENNIT_DEVICE void load(int stage) {
    if (left_-- > 0) {
      copy_async(piece_ + stage * sizeof(StripInputs), row_ + 16 * next_, 16 * next_ < values_);
      copy_record<kChannelThreads>(ring_[stage].history, *history_++);
      copy_record<kChannelThreads>(ring_[stage].d_state, *d_state_++);
      if (++next_ == strips_) next_ = 0, row_ += head_stride_, history_ = skip(history_, gap_);
    }
    copy_commit();
  }

  StripRing& ring_;
  int strips_, left_, gap_, next_ = 0, stage_ = 0;
  const StripHistory* history_;
  const StripState* d_state_;
  // This thread's 16 bytes of dO or dV.
  const uint16_t* row_;
  int64_t head_stride_;
  int values_;
  uint32_t piece_;
};

// Each warp's share of a sum over the channels, for each token.
struct alignas(16) WarpShares {
  TokenVector of[kChannelWarps];

  SENNIT_DEVICE float total(int slot) const {
    float sum = 0.0f;
#pragma unroll
    for (const TokenVector& share : of) sum += share[slot];
    return sum;
  }
};

// Takes the parts along q and k out of their gradients, as the L2 norm's backward does, and stores them. `d` already
// has the norm's factor. No warp may still be reading `along`.
SENNIT_DEVICE void store_key_gradients(Block (&d)[2][4], const Tile (&inputs)[2], WarpShares (&along)[2],
                                       const TokenFactors& factors, const ChunkedGradientParams& p, const Span& chunk,
                                       int key_head, int warp) {
  const Recurrence& in = p.inputs;
  if (in.normalize) {
    Fragment x[2][4];
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const int keys = n / 4, i = n % 4;
      float shares[4] = {};
      load_transposed(x[keys][i], inputs[keys], i, warp);
#pragma unroll
      for (int e = 0; e < 8; ++e) shares[own_column(e)] += element(x[keys][i], e) * d[keys][i][e];
      store_column_sums(along[keys].of[warp], i, shares);
    }
    sync_block();
    if (const int keys = thread_index() / kPortableChunk, slot = thread_index() % kPortableChunk; keys < 2) {
      const float norm = (keys ? factors.k_norm : factors.q_norm)[slot];
      along[keys].of[0][slot] = along[keys].total(slot) * norm * norm;
    }
    sync_block();
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const int keys = n / 4, i = n % 4;
      const auto parts = load_columns(along[keys].of[0], i);
#pragma unroll
      for (int e = 0; e < 8; ++e) d[keys][i][e] -= element(x[keys][i], e) * parts.at[own_column(e)];
    }
  }
#pragma unroll
  for (int keys = 0; keys < 2; ++keys) {
    ResultStrip(keys ? p.dk : p.dq, in, chunk, in.key_heads, key_head, in.key_size, warp).store(d[keys]);
  }
}

}  // namespace sennit::delta_rule::portable
