// Where a block's chunks and states lie, and what the forward records of each chunk for the backward.
#pragma once

#include "delta_rule/chunks/scalars.cuh"
#include "delta_rule/hopper/segment.cuh"
#include "delta_rule/recurrence/marks.cuh"
#include "tiles/params.cuh"
#include "tiles/transfer.cuh"

namespace sennit::delta_rule::hopper {

struct alignas(16) ChunkScalars {
  TokenScalars tokens;
  float fraction[kHeadSize];  // the state that enters the chunk is 2^fraction times the recorded one
};

// The matrices are images of shared memory, swizzle included.
struct ChunkRecord {
  uint8_t state[2 * sizeof(Tile)];
  uint8_t errors[sizeof(Tile)];
  uint8_t scores[sizeof(Panel)];
  uint8_t inverse[sizeof(Panel)];
  ChunkScalars scalars;
  float leaving_fraction[kHeadSize];  // as `fraction`, for the state that leaves
};
static_assert(sizeof(ChunkRecord) == kRecordBytes);

// One head of one segment. It lives in shared memory, to take no registers.
struct Walk {
  Segment segment;
  int head;

  SENNIT_DEVICE int chunks() const { return chunks_of(segment); }
  SENNIT_DEVICE int tokens_in(int chunk) const { return min(segment.length - chunk * kChunk, kChunk); }
  SENNIT_DEVICE bool first() const { return segment.piece == 0; }
  SENNIT_DEVICE bool last() const { return segment.piece == segment.pieces - 1; }
  SENNIT_DEVICE bool scanned_in(int pass) const {
    return segment.pieces > 0 && (pass == kFirstPass) == (segment.pieces > 1 && first());
  }

  SENNIT_DEVICE Place place(int chunk) const { return {segment.batch, segment.begin + chunk * kChunk, head}; }

  // Without its tokens if the head has a mark by now. One thread decides that for a block, as others may be marking it.
  SENNIT_DEVICE Walk unless_marked(const Marks& marks, const Recurrence& in) const {
    Walk walk = *this;
    if (has_own_mark(marks, in, segment.sequence, head))
      mark(marks, in, segment.sequence, head), walk.segment.length = 0;
    return walk;
  }

  // The chunk's first token in a dense [batch, tokens, heads] tensor, and in a strided one.
  SENNIT_DEVICE int64_t row(const Recurrence& in, int chunk) const {
    return (int64_t(segment.batch) * in.tokens + place(chunk).token) * in.value_heads + head;
  }
  SENNIT_DEVICE int64_t offset(const TokenRows& x, int chunk) const {
    return segment.batch * x.batch_stride + place(chunk).token * x.token_stride + head * x.head_stride;
  }

  // Indices into [chunks, heads], [sequences, heads] and [cuts, heads].
  SENNIT_DEVICE int64_t record(const Recurrence& in, int chunk) const {
    return int64_t(segment.first_chunk + chunk) * in.value_heads + head;
  }
  SENNIT_DEVICE int64_t state(const Recurrence& in) const { return int64_t(segment.sequence) * in.value_heads + head; }
  SENNIT_DEVICE int64_t boundary(const Recurrence& in, int step) const {
    return int64_t(segment.cut + step) * in.value_heads + head;
  }
};

// Starts the copies of a chunk's q, k and g, and arrives on their barrier, which also waits for `more_bytes`.
// An fp32 gate would not fit in shared memory, so it only goes as far as the L2 cache.
SENNIT_DEVICE void load_inputs(Tile& q, Tile& k, Tile& g, const Recurrence& in, const InputMaps& maps, Place at,
                               Mbarrier& barrier, int more_bytes) {
  const bool wide = in.g.dtype == kFloat32;
  mbarrier_arrive_expecting(barrier, (wide ? 2 : 3) * sizeof(Tile) + more_bytes);
  if (wide) {
    prefetch_tile(maps.g, at);
  } else {
    load_tile(g, maps.g, at, barrier);
  }
  at.head /= in.group;
  load_tile(k, maps.k, at, barrier);
  load_tile(q, maps.q, at, barrier);
}

// Stores a chunk of an output. `threads` threads call it, and thread 0 must commit and wait as for any bulk store.
SENNIT_DEVICE void store_chunk(const DenseRows& rows, const Recurrence& in, const Walk& walk, int chunk,
                               const Tile& tile, int thread, int threads) {
  const int tokens = walk.tokens_in(chunk);
  if (tokens < kChunk) {
    store_first_rows(rows.data + walk.row(in, chunk) * kHeadSize, in.value_heads * kHeadSize, tile, tokens, thread,
                     threads);
  } else if (thread == 0) {
    store_tile(rows.map, walk.place(chunk), tile);
  }
}

}  // namespace sennit::delta_rule::hopper
