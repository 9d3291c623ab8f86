// Where a scanning warp's 16 values of one head lie, as it goes through the chunks of a span.
#pragma once

#include "delta_rule/portable/chunked/records.cuh"

namespace sennit::delta_rule::portable {

// The blocks that share the values of a head.
SENNIT_DEVICE unsigned count_slabs(const Recurrence& in) { return (count_strips(in) + kScanWarps - 1) / kScanWarps; }

struct StripWalk {
  const ChunkedScanParams& p;
  const Recurrence& in;
  bool reverse;
  int head, warp, strip, chunks;
  Span span;

  // Through the whole sequence of scan `number`, which is an index into [N, HV, slabs].
  SENNIT_DEVICE StripWalk(const ChunkedScanParams& params, unsigned number, int own_warp, bool backwards)
      : p(params), in(params.inputs), reverse(backwards), warp(own_warp) {
    const unsigned slabs = count_slabs(in);
    strip = number % slabs * kScanWarps + warp;
    head = number / slabs % in.value_heads;
    span = sequence_span(in, p.table, number / slabs / in.value_heads);
    chunks = count_chunks(span.end - span.start);
  }

  // After the last turn a chunk has no tokens.
  SENNIT_DEVICE Span chunk_at(int turn) const {
    const int index = reverse ? chunks - 1 - turn : turn, start = span.start + index * kPortableChunk;
    const int end = turn < chunks ? min(start + kPortableChunk, span.end) : start;
    return {span.sequence, span.batch, start, end, span.first_chunk + index};
  }

  // Each warp fills its own columns with v or do.
  SENNIT_DEVICE void load_source(Panel& source, const Span& chunk) const {
    const int row = lane_index() / 2, piece = lane_index() % 2, value = 16 * strip + 8 * piece;
    const int left = value < in.value_size ? tokens_in(chunk) - row : 0;
    const uint16_t* from = row_start(p.source, chunk, row, head) + value;
#pragma unroll
    for (int i = 0; i < 4; ++i, from += 16 * p.source.token_stride) {
      copy_async(piece_address(source, i, row, 2 * warp + piece), from, 16 * i < left);
    }
  }

  // The warp's part of a head's records, which may be null.
  SENNIT_DEVICE SavedStrip saved_in(StoredBlock* records) const {
    if (!records || strip >= count_strips(in)) return {};
    return {records + strip * count_saved(in, reverse), count_key_blocks(in)};
  }
  SENNIT_DEVICE SavedStrip saved_at(const Span& chunk) const {
    return saved_in(saved_of(static_cast<StoredBlock*>(p.saved), in, chunk, head, reverse));
  }

  // In these three, null stands for zeros or for states that nobody wants.
  template <int Blocks>
  SENNIT_DEVICE void load_state(Block (&state)[Blocks], const float* states, int entry) const {
    for (Block& block : state) fill(block, 0.0f);
    if (states) for_state(state, states, entry, [](float& x, float from) { x = from; });
  }

  template <int Blocks>
  SENNIT_DEVICE void store_state(Block (&state)[Blocks], float* states, int entry) const {
    if (states) for_state(state, states, entry, [](float x, float& to) { to = x; });
  }

  template <int Blocks>
  SENNIT_DEVICE void store_intermediate_state(Block (&state)[Blocks], const Span& chunk) const {
    if (reverse || chunk.first_chunk >= p.intermediate_count) return;
    for_state(state, p.intermediate_states, chunk.first_chunk, [](float x, uint16_t& to) { to = pack_bf16(x, 0.0f); });
  }

 private:
  // Calls visit(element, place) for the lane's part of entry `entry` in a stack of the caller's states.
  template <int Blocks, class T, class Visit>
  SENNIT_DEVICE void for_state(Block (&state)[Blocks], T* states, int entry, Visit visit) const {
    const int value = 16 * strip + row_of(0), key = column_of(0), key_stride = afresh(p.state_key_stride);
    states += (int64_t(entry) * in.value_heads + head) * (in.key_size * in.value_size);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      T* own = states + (value + 8 * row) * p.state_value_stride + key * key_stride;
      const int keys = value + 8 * row < in.value_size ? in.key_size : 0;
#pragma unroll
      for (int i = 0; i < 4 * Blocks; ++i) {
        if (i / 2 * 8 < keys)
          visit(state[i / 4][i / 2 % 2 * 4 + 2 * row + i % 2], own[(i / 2 * 8 + i % 2) * key_stride]);
      }
    }
  }
};

}  // namespace sennit::delta_rule::portable
