// Moves a chunk between global memory and a block. What lies past a sequence's end or a head's size reads as 0 and is
// not written, so nothing of a neighbour, which may be NaN, enters a product.
#pragma once

#include "delta_rule/portable/chunked/blocks.cuh"
#include "delta_rule/portable/chunked/params.cuh"
#include "delta_rule/portable/sequences.cuh"
#include "primitives/async_copy.cuh"
#include "primitives/barrier.cuh"
#include "tiles/runs.cuh"

namespace sennit::delta_rule::portable {

SENNIT_DEVICE int tokens_in(const Span& chunk) { return chunk.end - chunk.start; }

SENNIT_DEVICE const uint16_t* row_start(const TokenRows& rows, const Span& chunk, int token, int head) {
  return static_cast<const uint16_t*>(rows.data) + row_index(rows, chunk.batch, chunk.start + token, head);
}

// A thread's share of copying a chunk of q or k from channel `first` on, in passes that can go between other work.
template <int Threads, class Matrix = Tile>
struct TileCopy {
  static constexpr int kPieces = 8 * sizeof(Matrix) / sizeof(Panel);
  static constexpr int kRows = Threads / kPieces, kPasses = kPortableChunk / kRows;
  const uint16_t* from;
  int64_t step;
  uint32_t to;
  int left;

  SENNIT_DEVICE TileCopy(Matrix& tile, const TokenRows& rows, const Span& chunk, int head, int size, int first = 0) {
    const int row = thread_index() / kPieces, piece = thread_index() % kPieces;
    from = row_start(rows, chunk, row, head) + first + 8 * piece, step = kRows * rows.token_stride;
    to = piece_address(tile, 0, row, piece);
    left = first + 8 * piece < size ? tokens_in(chunk) - row : 0;
  }

  // They come in order.
  SENNIT_DEVICE void pass(int number) {
    copy_async(to + number * kRows * 128, from, number * kRows < left), from += step;
  }
};

// All of a block's threads start the whole copy.
template <int Threads, class Matrix>
SENNIT_DEVICE void copy_tile(Matrix& tile, const TokenRows& rows, const Span& chunk, int head, int size,
                             int first = 0) {
  TileCopy<Threads, Matrix> copy(tile, rows, chunk, head, size, first);
#pragma unroll
  for (int pass = 0; pass < copy.kPasses; ++pass) copy.pass(pass);
}

// The same two for a record. Passes beyond its end do nothing.
template <int Threads, class Record>
SENNIT_DEVICE void copy_record_pass(Record& to, const Record& from, int pass, bool present = true) {
  const int own = 16 * thread_index(), first = 16 * Threads * pass, left = int(sizeof(Record)) - first;
  if (left >= 16 * Threads || own < left) {
    copy_async(shared_address(&to) + own + first, reinterpret_cast<const uint8_t*>(&from) + own + first, present);
  }
}
template <int Threads, class Record>
SENNIT_DEVICE void copy_record(Record& to, const Record& from) {
#pragma unroll
  for (int pass = 0; 16 * Threads * pass < int(sizeof(Record)); ++pass) copy_record_pass<Threads>(to, from, pass);
}

SENNIT_DEVICE void finish_copies() {
  copy_commit();
  copy_wait<0>();
  sync_block();
}

// A warp's 16 channels of a chunk in a dense result of 16-bit numbers.
struct ResultStrip {
  uint16_t* first;  // of the lane's four channels in its first token
  int pitch, tokens_left;

  SENNIT_DEVICE ResultStrip(void* result, const Recurrence& in, const Span& chunk, int heads, int head, int size,
                            int strip) {
    const int channel = 16 * strip + lane_index() % 2 * 8 + (lane_index() & 2) * 2, token = row_of(0);
    first = static_cast<uint16_t*>(result) + dense_index(in, chunk.batch, chunk.start + token, heads, head) * size +
            channel;
    pitch = heads * size;
    tokens_left = channel < size ? tokens_in(chunk) - token : 0;
  }

  // The lane's four channels of a token in one half of x, which has the channels as rows. Neighbouring lanes trade
  // pairs, so that each store fills whole sectors.
  static SENNIT_DEVICE uint64_t run_of(const Fragment& x, int half) {
    const bool odd = lane_index() % 2;
    const uint32_t low = transpose_matrix(x[2 * half]), high = transpose_matrix(x[2 * half + 1]);
    const uint32_t traded = shuffle_xor(odd ? low : high, 1);
    return uint64_t(odd ? high : traded) << 32 | (odd ? traded : low);
  }

  // Stores some blocks of 16 tokens, from block `skipped` on.
  template <int Blocks>
  SENNIT_DEVICE void store(const Fragment (&x)[Blocks], int skipped = 0) const {
    uint64_t runs[2 * Blocks];
    uint16_t* to = first + 16 * skipped * int64_t(pitch);
#pragma unroll
    for (int n = 0; n < 2 * Blocks; ++n) runs[n] = run_of(x[n / 2], n % 2);
#pragma unroll
    for (int n = 0; n < 2 * Blocks; ++n, to += 8 * int64_t(pitch)) {
      if (16 * skipped + 8 * n < tokens_left) *reinterpret_cast<uint64_t*>(to) = runs[n];
    }
  }

  SENNIT_DEVICE void store(const Block (&x)[4]) const {
    Fragment packed[4];
    pack_all(packed, x), store(packed);
  }
};

}  // namespace sennit::delta_rule::portable
