// How the gradient kernels of both rules start and end. A block takes one chunk of a key head, and visits its value
// heads in order. Each warp owns 16 channels, which are the rows of its blocks, with the tokens as columns.
#pragma once

#include "delta_rule/portable/chunked/records.cuh"

namespace sennit::delta_rule::portable {

// A trail says where the scans left their records of a chunk. For a value head it has factors<Factors>(head),
// history(head) and d_states(head). The next head's history starts history_gap() pieces of 16 bytes after this one's
// last strip.

// What a strip of values adds to the products.
template <int Warps>
struct StripInputs {
  StoredBlock rows[2][4];  // dO and dV, with tokens as rows
  StoredBlock errors[kErrorBlocks];
  StoredBlock state[Warps], d_state[Warps];
};

// All that sums over the values.
template <int Warps>
struct ValueProducts {
  using Dealt = DealtTo<Warps>;
  Block read[4] = {}, recalled[4] = {}, written[4] = {};  // S dO^T, S dV^T and Z E^T
  Block through = {};                                     // S Z^T, of which only the diagonal counts
  Block squares[Dealt::kTurns] = {};                      // of dO E^T and dV E^T

  SENNIT_DEVICE void add(const StripInputs<Warps>& strip, int warp) {
    Fragment S, Z, x, y;
    load_transposed(S, strip.state[warp]);
    load_transposed(Z, strip.d_state[warp]);
    multiply(through, S, Z);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      load_right(y, strip.rows[0][i]), multiply(read[i], S, y);
      load_right(y, strip.rows[1][i]), multiply(recalled[i], S, y);
      load_right_transposed(y, strip.errors[i]), multiply(written[i], Z, y);
    }
#pragma unroll
    for (int turn = 0; turn < Dealt::kTurns; ++turn) {
      const Dealt at(warp, turn);
      if (Warps * (turn + 1) > 20 && !at.exists()) continue;
      load(x, strip.rows[at.keys][at.i]), load_right_transposed(y, strip.errors[at.j]);
      multiply(squares[turn], x, y);
    }
  }
};

// Strips pass through a ring, which runs on from one value head into the next.
constexpr int kRingStages = 3;
template <int Warps>
using StripRing = StripInputs<Warps>[kRingStages];
static_assert(kLeastHeadSize / 16 >= kRingStages, "what is copied along with a head's first strip lands by its last");

// Each warp copies its own block of the states. It is zeros past the last key.
template <int Warps>
class StripFeed {
 public:
  template <class Trail>
  SENNIT_DEVICE StripFeed(StripRing<Warps>& ring, const ChunkedGradientParams& p, const Span& chunk, const Trail& trail,
                          int head, int heads, int first_block = 0)
      : ring_(ring),
        strips_(count_strips(p.inputs)),
        keys_(count_key_blocks(p.inputs)),
        left_(strips_ * heads),
        gap_(trail.history_gap()) {
    const int thread = thread_index(), token = thread % 128 / 2, half = thread % 2;
    history_ = reinterpret_cast<const Piece*>(trail.history(head)) + thread;
    d_state_ = reinterpret_cast<const Piece*>(trail.d_states(head) + first_block) + thread;
    first_block_ = first_block;
#pragma unroll
    for (int i = 0; i < kRowCopies; ++i) {
      const TokenRows& rows = i + thread / 128 ? p.dv : p.d_o;
      row_[i] = row_start(rows, chunk, token, head) + 8 * half;
      head_stride_[i] = rows.head_stride;
    }
    values_ = token < tokens_in(chunk) ? p.inputs.value_size - 8 * half : 0;
    piece_ = shared_address(&ring[0].rows[thread / 128][token / 16].pairs[token / 8 % 2 + 2 * half][token % 8 * 4]);
#pragma unroll
    for (int stage = 0; stage < kRingStages - 1; ++stage) load(stage);
  }

  // Sums over the next head's values. `load_more` may copy to what the block read for the head before.
  template <class LoadMore>
  SENNIT_DEVICE void sum_head(ValueProducts<Warps>& products, int warp, LoadMore load_more) {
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
  using Piece = Vector<uint32_t, 4>;
  static constexpr int kRowCopies = Warps == 8 ? 1 : 2;

  SENNIT_DEVICE void load(int stage) {
    if (left_-- > 0) {
      StripInputs<Warps>& to = ring_[stage];
      const int thread = thread_index();
      const bool has_keys = first_block_ + thread / 32 < keys_;
#pragma unroll
      for (int i = 0; i < kRowCopies; ++i) {
        if (Warps == 6 && thread >= 128) break;
        copy_async(piece_ + stage * sizeof to + i * sizeof to.rows[0], row_[i] + 16 * next_, 16 * next_ < values_);
      }
      if (thread < 32 * kErrorBlocks) copy_async(shared_address(to.errors) + 16 * thread, history_ + 32 * keys_);
      copy_async(shared_address(to.state) + 16 * thread, history_ + 32 * first_block_, has_keys);
      copy_async(shared_address(to.d_state) + 16 * thread, d_state_, has_keys);
      history_ += 32 * (keys_ + kErrorBlocks), d_state_ += 32 * keys_;
      if (++next_ == strips_) {
        next_ = 0, history_ += gap_;
#pragma unroll
        for (int i = 0; i < kRowCopies; ++i) row_[i] += head_stride_[i];
      }
    }
    copy_commit();
  }

  StripRing<Warps>& ring_;
  int strips_, keys_, left_, gap_, first_block_, next_ = 0, stage_ = 0;
  const Piece *history_, *d_state_;
  // This thread's 16 bytes of dO or dV, or of both.
  const uint16_t* row_[kRowCopies];
  int64_t head_stride_[kRowCopies];
  int values_;
  uint32_t piece_;
};

// Each warp's share of a sum over the channels, for each token.
template <int Warps>
struct alignas(16) WarpShares {
  TokenVector of[Warps];

  SENNIT_DEVICE float total(int slot) const {
    float sum = 0.0f;
#pragma unroll
    for (const TokenVector& share : of) sum += share[slot];
    return sum;
  }
};

// Which of a head's channels a block is at. It takes more than 128 in two parts.
struct KeyPart {
  int first = 0;
  bool last = true;
  TokenVector* earlier = nullptr;  // <q, dq> and <k, dk> of the first part
};

// The first part's dq and dk were stored before their parts along q and k were known. `along` has those.
template <int Warps>
SENNIT_DEVICE void project_first_part(const WarpShares<Warps> (&along)[2], const ChunkedGradientParams& p,
                                      const Span& chunk, int key_head) {
  using Piece = Vector<uint32_t, 4>;
  const Recurrence& in = p.inputs;
  const int piece = thread_index() % 16;
#pragma unroll 1
  for (int token = thread_index() / 16; token < tokens_in(chunk); token += 2 * Warps) {
    const int64_t row = dense_index(in, chunk.batch, chunk.start + token, in.key_heads, key_head) * in.key_size;
    Piece* const to[2] = {reinterpret_cast<Piece*>(p.dq + row) + piece, reinterpret_cast<Piece*>(p.dk + row) + piece};
    Piece x[2], d[2];
#pragma unroll
    for (int keys = 0; keys < 2; ++keys) {
      x[keys] = reinterpret_cast<const Piece*>(row_start(keys ? in.k : in.q, chunk, token, key_head))[piece];
      d[keys] = *to[keys];
    }
#pragma unroll
    for (int keys = 0; keys < 2; ++keys) {
      const float part = along[keys].of[0][column_slot(token)];
      Block projected;
#pragma unroll
      for (int e = 0; e < 8; ++e) projected[e] = element(d[keys].at, e) - element(x[keys].at, e) * part;
      pack(d[keys].at, projected), *to[keys] = d[keys];
    }
  }
}

// Takes the parts along q and k out of their gradients, as the L2 norm's backward does, and stores them. `d` already
// has the norm's factor. No warp may still be reading `along`.
template <int Warps, class Matrix>
SENNIT_DEVICE void store_key_gradients(Block (&d)[2][4], const Matrix (&inputs)[2], WarpShares<Warps> (&along)[2],
                                       const TokenFactors& factors, const ChunkedGradientParams& p, const Span& chunk,
                                       int key_head, int warp, const KeyPart& part = {}) {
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
      const float total = along[keys].total(slot) + (part.first ? part.earlier[keys][slot] : 0.0f);
      if (!part.last) part.earlier[keys][slot] = total;
      along[keys].of[0][slot] = part.last ? total * norm * norm : 0.0f;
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
    ResultStrip(keys ? p.dk : p.dq, in, chunk, in.key_heads, key_head, in.key_size, part.first / 16 + warp)
        .store(d[keys]);
  }
  if (in.normalize && part.first) project_first_part(along, p, chunk, key_head);
}

}  // namespace sennit::delta_rule::portable
