// Which rows a block owns, and which rows of the other side they see.
//
// A block owns keys or queries of one sequence and one key head. Its query rows are (token, head) pairs, with the heads
// of the group innermost, so the group shares each key that is loaded.
#pragma once

#include "attention/cache/slots.cuh"
#include "attention/portable/scores.cuh"
#include "primitives/barrier.cuh"

namespace sennit::attention::portable {

using cache::Range;

struct Work {
  int batch;
  int head;  // of the keys
  int split;
  Range own;      // the sequence's tokens on the side that the block owns
  Range visited;  // and on the other
  Range rows;     // the block's, among the rows of `own`. There may be none.
  int home;       // the sequence in a cache
  bool is_refused;
  int sequence;  // in a packed batch too. The rows past the last offset have the last one's number.
  int lowest;    // the first key that a forward may read
};

// Only masks, pages and the final stores need the work. In shared memory it takes no registers from the walk.
SENNIT_DEVICE const Work& set_aside(Work& shared, const Work& work) {
  static_assert(sizeof(Work) <= kSpareBytes);
  if (threadIdx.x == 0) shared = work;
  sync_block();
  return shared;
}

// Entry n of the offsets, clamped. After the last comes the end of the tensor.
SENNIT_DEVICE int offset_at(const int32_t* offsets, int n, int sequences, int tokens) {
  return n > sequences ? tokens : min(max(offsets[n], 0), tokens);
}

// In a packed batch, sequence n has the tiles from (its first row / Own + n) on. That leaves each sequence enough, with
// at most one to spare, and needs no table. The rows past the last offset are one more sequence, which sees nothing.
template <int Own, bool OwnsKeys, bool Packs = true>
SENNIT_DEVICE Work find_work(const PortableAttention& in, const TileOrder& order) {
  uint32_t of_head = blockIdx.x / order.tiles, turn = blockIdx.x % order.tiles;
  if (of_head >= order.single_heads) {
    const uint32_t number = blockIdx.x - order.single_heads * order.tiles;
    of_head = order.single_heads + number % order.merged_heads, turn = number / order.merged_heads;
  }
  const uint32_t of_batch = of_head / in.key_heads;
  const int own_tokens = OwnsKeys ? in.keys : in.queries, visited_tokens = OwnsKeys ? in.queries : in.keys;
  const int group = OwnsKeys ? 1 : in.group;
  // Under a causal mask the first keys and the last queries have the most to do, so they start first.
  int tile = OwnsKeys ? turn : order.tiles - 1 - turn;
  Work work = {int(of_batch % in.sequences),
               int(of_head % in.key_heads),
               int(of_batch / in.sequences),
               {0, own_tokens},
               {0, visited_tokens}};
  work.sequence = work.batch;
  if (Packs && in.query_offsets) {
    const int32_t* own = OwnsKeys ? in.key_offsets : in.query_offsets;
    const int32_t* visited = OwnsKeys ? in.query_offsets : in.key_offsets;
    auto first_tile = [&](int n) { return offset_at(own, n, in.sequences, own_tokens) * group / Own + n; };
    auto range = [&](const int32_t* offsets, int n, int tokens) {
      const int first = offset_at(offsets, n, in.sequences, tokens);
      return Range{first, max(offset_at(offsets, n + 1, in.sequences, tokens) - first, 0)};
    };
    int n = 0;
    for (int after = in.sequences + 1; after - n > 1;) {
      const int middle = (n + after) / 2;
      (first_tile(middle) <= tile ? n : after) = middle;
    }
    tile -= first_tile(n);
    work.own = range(own, n, own_tokens);
    work.sequence = min(n, in.sequences - 1);
    // Keys that lie in a cache have no offsets.
    work.visited = n == in.sequences ? Range{} : visited ? range(visited, n, visited_tokens) : work.visited;
  }
  const int rows = work.own.count * group;
  if (tile >= 0 && tile < (rows + Own - 1) / Own) work.rows = {tile * Own, min(rows - tile * Own, Own)};
  return work;
}

struct QueryRow {
  int token;  // in the tensor
  int head;
};

SENNIT_DEVICE QueryRow query_row(const PortableAttention& in, const Work& work, int row) {
  const uint32_t index = work.rows.first + row, token = index / in.group;
  return {work.own.first + int(token), work.head * in.group + int(index - token * in.group)};
}

// The numbers of a row in [B, Tq, H, ...] and in [B, H, Tq].
SENNIT_DEVICE int64_t token_major(const PortableAttention& in, int64_t batch, QueryRow row) {
  return (batch * in.queries + row.token) * (in.key_heads * in.group) + row.head;
}
SENNIT_DEVICE int64_t head_major(const PortableAttention& in, int64_t batch, QueryRow row) {
  return (batch * (in.key_heads * in.group) + row.head) * in.queries + row.token;
}

// The same for a row of dq, and for one of the block's keys in dk and dv.
SENNIT_DEVICE int64_t query_index(const AttendBackwardParams& p, int64_t batch, QueryRow row) {
  return (batch * p.problem.queries + row.token) * p.query_pitch + row.head;
}
SENNIT_DEVICE int64_t key_index(const AttendBackwardParams& p, const Work& work, int row) {
  return (int64_t{work.batch} * p.problem.keys + work.own.first + work.rows.first + row) * p.key_pitch + work.head;
}

struct Span {
  int begin;
  int end;
};

// The visited tokens that one of the block's rows sees, counted from the sequence's first. Both ends grow with the row.
template <bool OwnsKeys>
SENNIT_DEVICE Span seen_by(const PortableAttention& in, const Work& work, int row) {
  const uint32_t index = work.rows.first + min(row, work.rows.count - 1);
  const int diagonal = int(OwnsKeys ? index : index / in.group) - work.own.count + work.visited.count;
  const int before = OwnsKeys ? in.right : in.left, after = OwnsKeys ? in.left : in.right;
  return {max(diagonal - before, 0), max(min(diagonal + after, work.visited.count - 1) + 1, 0)};
}

// What any of the block's rows sees, and what all of them see.
struct Sight {
  Span any;
  Span all;
};

template <bool OwnsKeys>
SENNIT_DEVICE Sight sight_of(const PortableAttention& in, const Work& work) {
  const Span top = seen_by<OwnsKeys>(in, work, 0), bottom = seen_by<OwnsKeys>(in, work, work.rows.count - 1);
  return {{top.begin, bottom.end}, {bottom.begin, top.end}};
}

// A backward's steps go from the last tokens to the first, so that blocks which start together read the same rows
// together. The walk is over once `first` lies before what is seen.
template <class T>
struct Step {
  int first;
  int member;  // of the group, when queries are visited

  static SENNIT_DEVICE Step start(Span seen) {
    return {seen.begin < seen.end ? seen.begin + (seen.end - seen.begin - 1) / T::kStep * T::kStep : -1, 0};
  }
  SENNIT_DEVICE Step next(int members) const {
    return member + 1 < members ? Step{first, member + 1} : Step{first - T::kStep, 0};
  }

  // Starts to copy the step's rows, of those before `end`. `start` is the thread_start() of token 0 and member 0.
  SENNIT_DEVICE void copy(Matrix<T, T::kStep>& to, const TokenRows& rows, const uint8_t* start, int width,
                          int end) const {
    const int64_t offset = uint32_t(first) * rows.token_stride + uint32_t(member) * rows.head_stride;
    copy_rows(to, start + offset * T::kElementBytes, rows.token_stride, end - first, width);
    copy_commit();
  }
};

// Sets the scores that their rows do not see to -inf, in the step that starts at `first`. Most steps have none.
template <class T, bool OwnsKeys>
SENNIT_DEVICE void mask_scores(typename T::Scores& scores, const PortableAttention& in, const Work& work,
                               const Sight& sight, int first) {
  if (first >= sight.all.begin && first + T::kStep <= sight.all.end) return;
  Span seen[T::kLaneRows];
  const int start = first + column_of(0);
#pragma unroll
  for (int r = 0; r < T::kLaneRows; ++r) {
    const Span span = seen_by<OwnsKeys>(in, work, T::lane_row(r));
    seen[r] = {span.begin - start, span.end - start};
  }
  for_elements(scores, [&](float& x, int r, int block, int e) {
    const int column = 16 * block + e / 4 * 8 + e % 2;
    if (column < seen[r].begin || column >= seen[r].end) x = -kInfinity;
  });
}

}  // namespace sennit::attention::portable
