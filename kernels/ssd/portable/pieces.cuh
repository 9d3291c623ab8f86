// A piece is the part of one sequence that lies in one window. Kernels take a window's pieces one after another, and
// load no token outside the piece at hand, so not even a NaN passes between sequences. Only a window's first piece can
// continue a state, and only its last can leave one to the next, so a checkpoint for each window is enough.
#pragma once

#include "ssd/portable/params.cuh"
#include "ssd/squares/square.cuh"

namespace sennit::ssd::portable {

SENNIT_DEVICE int squares_across(int size) { return (size + kSide - 1u) / kSide; }

SENNIT_DEVICE int highest_bit(uint64_t bits) {
  const int bit = bits >> 32 ? 32 : 0;
  const uint32_t word = bits >> bit;
  int inside = 0;
#pragma unroll
  for (int step = 16; step > 0; step /= 2) inside += word >> (inside + step) ? step : 0;
  return bit + inside;
}

// The span that holds a token: -1 before all, and their number after all.
SENNIT_DEVICE int span_at(const ScanInputs& in, int token) {
  int low = -1, high = in.spans;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (in.span_offsets[middle] <= token) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

SENNIT_DEVICE int64_t span_id(const ScanInputs& in, int span) {
  return load_index(in.span_ids.data, span, in.span_ids.dtype);
}

// Whether the id changes anywhere from one span to a later one. Those between them are empty.
SENNIT_DEVICE bool id_changes(const ScanInputs& in, int earlier, int later) {
  const int64_t id = span_id(in, later);
  while (earlier < later && span_id(in, earlier) == id) ++earlier;
  return earlier < later;
}

// The entry of the initial states that a span's sequence starts from, or -1.
SENNIT_DEVICE int initial_entry(const ScanInputs& in, int span) {
  if (span < 0 || span >= in.spans) return -1;
  const int64_t id = span_id(in, span);
  return id >= 0 && id < in.initial_count ? static_cast<int>(id) : -1;
}

struct Window {
  int batch, index;
  WindowCuts cuts;

  SENNIT_DEVICE Window(const ScanInputs& in, int row, int number) : batch(row), index(number) {
    if (in.cuts) {
      cuts = in.cuts[batch * in.windows + index];
    } else {
      cuts = {index == 0, index == in.windows - 1 ? uint64_t{1} << (in.tokens - 1) % kSide : 0, 0, 0};
    }
  }
  // Counted over all rows.
  SENNIT_DEVICE Window(const ScanInputs& in, uint32_t number) : Window(in, number / in.windows, number % in.windows) {}

  SENNIT_DEVICE int length(const ScanInputs& in) const { return min(in.tokens - index * kSide, kSide); }

  // Where the piece that holds a position starts.
  SENNIT_DEVICE int piece_start(int position) const {
    return highest_bit((cuts.starts | uint64_t{1} << cuts.lead) & ~uint64_t{0} >> (kSide - 1 - position));
  }
};

// 64 x 64 of a head's state.
struct Corner {
  int head, row, column;
};

template <class T>
struct Piece {
  int batch, window, token, count;
  bool starts, ends;  // its sequence
  int entry;          // of the initial states that it starts from, or -1

  SENNIT_DEVICE Piece(const ScanInputs& in, const Window& of, int position)
      : batch(of.batch), window(of.batch * in.windows + of.index), token(of.index * kSide + position) {
    const uint64_t later = of.cuts.ends >> position;
    count = later ? highest_bit(later ^ (later - 1)) + 1 : kSide - position + of.cuts.overhang;
    starts = of.cuts.starts >> position & 1;
    ends = later != 0;
    entry = starts && in.span_ids.data ? initial_entry(in, span_at(in, token)) : token == 0 ? batch : -1;
  }

  // Of its first token, among those of all rows.
  SENNIT_DEVICE int row(const ScanInputs& in) const { return batch * in.tokens + token; }

  SENNIT_DEVICE Matrix of_head(const ScanInputs& in, const TokenRows& rows, int head, int column) const {
    return token_matrix(rows, batch, token, head, column, count, in.head_size, input_dtype<T>(in.x.dtype));
  }
  SENNIT_DEVICE Matrix of_group(const ScanInputs& in, const TokenRows& rows, int group, int column) const {
    return token_matrix(rows, batch, token, group, column, count, in.state_size, input_dtype<T>(in.x.dtype));
  }

  // A state is kept as strips of at most 64 columns, so that a square is contiguous. N is rounded up to 8.
  SENNIT_DEVICE Matrix checkpoint(const ScanInputs& in, const void* checkpoints, Corner at) const {
    const int columns = (in.state_size + 7) & ~7, width = min(columns - at.column, kSide);
    const int64_t state = (int64_t{window} * in.heads + at.head) * (in.head_size * columns);
    const int within = at.column * in.head_size + at.row * width;
    return {checkpoints, state + within, width, in.head_size - at.row, width, kDtypeOf<T>};
  }

  // S and dS.
  SENNIT_DEVICE Matrix entering(const ScanInputs& in, Corner at) const {
    return starts ? of_states(in, in.initial_states, entry, at) : checkpoint(in, in.checkpoints, at);
  }
  SENNIT_DEVICE Matrix leaving(const ScanInputs& in, const Retreat& retreat, Corner at) const {
    const int last = token + count == in.tokens ? batch : -1;
    return ends ? of_states(in, retreat.d_final_states, last, at) : checkpoint(in, retreat.checkpoints, at);
  }

  // Zeros if `index` is negative.
  static SENNIT_DEVICE Matrix of_states(const ScanInputs& in, const void* states, int index, Corner at,
                                        int dtype = kFloat32) {
    return state_matrix(index < 0 ? nullptr : states, int64_t{index} * in.heads + at.head, at.row, at.column,
                        in.head_size, in.state_size, dtype);
  }
};

// Calls visit(piece) for each piece of the block's (x) window.
template <class T, class Visit>
SENNIT_DEVICE void for_pieces(const ScanInputs& in, Visit visit) {
  const Window window(in, blockIdx.x);
#pragma unroll 1
  for (int position = window.cuts.lead; position < window.length(in);) {
    const Piece<T> piece(in, window, position);
    visit(piece);
    position += piece.count;
  }
}

// The heads of one group that a block (y) takes.
struct HeadSet {
  int group, begin, end;

  SENNIT_DEVICE explicit HeadSet(const ScanInputs& in) : group(blockIdx.y / in.head_sets) {
    begin = group * in.group + blockIdx.y % in.head_sets * in.block_heads;
    end = min(begin + in.block_heads, (group + 1) * in.group);
  }
};

}  // namespace sennit::ssd::portable
