// Attention's forward, with or without a cache. A block owns a tile of query rows and walks the keys that they see.
//   S = Q K^T      P = exp(S - top)      O += P V      o = O / sum(P)
// P stays in registers as the left operand of the second product. Shared memory's bandwidth bounds mma.sync, so a warp
// owns 32 rows where its registers allow: each fragment of K and V then serves four instructions. K and V have one
// buffer each, and one is filled while the other is used.
//
// Decode is the same walk by blocks of one warp and 16 rows, each with its own part of the keys. Several such blocks
// share a multiprocessor. One warp's barriers cost nothing, so it refills each buffer as soon as it has used it, and
// nearly all of shared memory is in flight. It also stores the new keys, which saves a launch, and reads them where
// the caller has them, so that no block waits for that store.
#pragma once

#include "attention/cache/append.cuh"
#include "attention/cache/judge.cuh"
#include "attention/portable/own.cuh"
#include "attention/portable/terms.cuh"

namespace sennit::attention::portable {

template <class T>
struct ForwardShared {
  typename OwnRows<T, false>::Room q;
  Matrix<T, T::kStep> k;
  Matrix<T, T::kStep> v;
  Work work;
};

// Into how many parts a sequence's keys are split. Lengths that only the device knows may differ a lot, so a decode
// gives each sequence its share of the parts that fill the GPU. The blocks that it does not need end at once.
SENNIT_DEVICE int count_parts(const AttendParams& p, int keys) {
  if (p.shared_parts == 0.0f) return p.splits;
  float all_keys = 0.0f;
  for (int sequence = lane_index(); sequence < p.problem.sequences; sequence += 32) {
    all_keys += min(cache::cached_keys(p.slots, sequence, 0).count, p.problem.left + p.problem.queries);
  }
  const float parts = p.shared_parts * keys * inverse_or_zero(sum_lanes<1, 32>(all_keys));
  return min(max(static_cast<int>(parts + 0.5f), 1), p.splits);
}

// Copies one step's keys or values after another. Those that lie in one page are a plain run of rows.
template <class T>
struct Reader {
  const TokenRows &rows, &new_rows;
  int width;
  const uint8_t* next;

  SENNIT_DEVICE void seek(cache::Place place, int head) {
    next = thread_start<T>(cache::row_address(rows, T::kElementBytes, place, head), rows.token_stride);
  }

  // Starts to copy up to `count` rows, from the sequence's key `first` on. A decode finds those from
  // `first_new` on in `new_rows`.
  SENNIT_DEVICE void copy(Matrix<T, T::kStep>& to, const cache::CacheSlots& c, const Work& work, int first, int count,
                          int first_new) {
    const int stored = T::kWarps == 1 ? first_new - first : T::kStep, copied = min(count, T::kStep);
    if (c.block_table || !c.aligned || (T::kSinks && c.from_first) || stored < copied) {
      const int slot = work.visited.first + first;
      const cache::Place start = cache::place_of(c, work.home, slot);
      const int hidden = T::kSinks ? work.lowest - first : 0;
      const bool is_run = cache::is_valid(c, start.entry) && start.slot + copied <= c.page_size;
      if (!c.aligned || stored < copied || hidden > 0 || !is_run) {
        gather_rows(to, count, width, c.aligned, [&, home = work.home, head = work.head](int row) {
          if (row < hidden) return static_cast<const uint8_t*>(nullptr);
          if (row >= stored) return cache::row_address(new_rows, T::kElementBytes, {work.batch, row - stored}, head);
          const cache::Place place = cache::place_of(c, home, slot + row);
          return cache::is_valid(c, place.entry) ? cache::row_address(rows, T::kElementBytes, place, head) : nullptr;
        });
        return copy_commit();
      }
      seek(start, work.head);
    }
    copy_rows(to, next, rows.token_stride, count, width);
    copy_commit();
    next += rows.token_stride * (T::kStep * T::kElementBytes);
  }
};

// Checks the sequence's indices, and in a decode then stores its new keys. Returns whether it is refused.
template <bool Decodes>
SENNIT_DEVICE bool admit(const AttendParams& p, const Work& work) {
  const cache::CacheSlots& c = p.slots;
  const uint32_t pieces = Decodes ? p.append.pieces : 0;
  const bool reports = work.head == 0 && work.rows.first == 0;
  if (c.verdicts ? c.verdicts[work.sequence] : c.faults.record && cache::judge(c, work.sequence, pieces > 0, reports)) {
    return true;
  }
  if constexpr (Decodes) {
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < c.added * pieces; i += 32) {
      cache::append_piece(p.append, c, work.batch, work.head, i / pieces, i % pieces);
    }
  }
  return false;
}

// The running softmax of a lane's rows. `top` follows a row's largest score only when that has grown by more than
// kSlack, so most steps need neither an exchange between lanes nor a rescaling. Each row decides for itself.
template <class T>
struct Softmax {
  static constexpr float kSlack = 2.0f;
  static constexpr bool kTwice = !T::kVaried && T::kWarps > 1 && T::kSlices == 1;
  float top[T::kLaneRows];
  float total[T::kLaneRows];  // of this lane's columns

  SENNIT_DEVICE Softmax() {
#pragma unroll
    for (int r = 0; r < T::kLaneRows; ++r) top[r] = kLowest, total[r] = 0.0f;
  }

  SENNIT_DEVICE bool has_own_scale(int r) const { return is_huge(top[r]) & (top[r] != kLowest); }

  SENNIT_DEVICE bool outgrows(float score, int r, float outer) const {
    return score * scale_at(top[r], outer) > top[r] + kSlack;
  }

  SENNIT_DEVICE void weigh(float& x, int r, float scale) { total[r] += x = fast_exp2(fmaf(x, scale, -top[r])); }

  // Turns scores into weights and calls `use`. In the usual kernels for training that is compiled
  // twice, so that only warps with a huge row pay for a scale for each row.
  template <class Use>
  SENNIT_DEVICE void step(typename T::Scores& scores, typename T::Sums& sums, float outer, Use use) {
    float largest[T::kLaneRows] = {};
    for_elements(scores, [&](float x, int r, int block, int e) {
      largest[r] = block == 0 && own_column(e) == 0 ? x : fmaxf(largest[r], x);
    });
    bool grown = false;
#pragma unroll
    for (int r = 0; r < T::kLaneRows; ++r) grown |= (largest[r] * outer > top[r] + kSlack) | has_own_scale(r);
    if (ballot(grown)) {
      float factor[T::kLaneRows];
      bool any_huge = false;
#pragma unroll
      for (int r = 0; r < T::kLaneRows; ++r) {
        const float of_pair = fmaxf(largest[r], shuffle_xor(largest[r], 1));
        const float of_row = fmaxf(of_pair, shuffle_xor(of_pair, 2));
        const bool follows = outgrows(of_row, r, outer);
        const float higher = follows ? shift_for(of_row, outer) : top[r];
        factor[r] = follows ? fast_exp2(top[r] - higher) : 1.0f;
        top[r] = higher;
        total[r] *= factor[r];
        any_huge |= has_own_scale(r);
      }
      for_elements(sums, [&](float& x, int r, int, int) { x *= factor[r]; });
      if (kTwice && __builtin_expect(ballot(any_huge) != 0, 0)) {
        for_elements(scores, [&](float& x, int r, int, int) { weigh(x, r, scale_at(top[r], outer)); });
        return use();
      }
    }
    for_elements(scores, [&](float& x, int r, int, int) { weigh(x, r, kTwice ? outer : scale_at(top[r], outer)); });
    use();
  }
};

template <class T>
SENNIT_DEVICE void attend(const AttendParams& p) {
  constexpr bool kDecodes = T::kWarps == 1;
  const PortableAttention& in = p.problem;
  auto& shared = shared_memory<ForwardShared<T>>();
  Work found = find_work<T::kOwn, false, !kDecodes>(in, p.order);
  if (found.rows.count == 0) return;
  found.home = !kDecodes && in.key_offsets ? 0 : cache::home_of(p.slots, found.sequence);
  if (kDecodes || (!in.key_offsets && found.visited.count > 0))
    found.visited = cache::cached_keys(p.slots, found.sequence, found.home);

  const Sight sight = sight_of<false>(in, found);
  // Where the keys are split, a block after the last part admits the sequence, and the merge reads its verdict.
  const bool only_admits = found.split == p.splits;
  found.lowest = sight.any.begin;
  const int start = T::kSinks && p.slots.from_first ? found.lowest / T::kStep * T::kStep : found.lowest;
  const int seen = max(sight.any.end - start, 0);
  const int parts = kDecodes && !only_admits ? count_parts(p, seen) : p.splits;
  const int share = (static_cast<uint32_t>(seen + T::kStep - 1) / T::kStep + parts - 1) / parts * T::kStep;
  const int begin = start + min(found.split, parts) * share, end = min(begin + share, sight.any.end);
  const int first_new = found.visited.count - (p.append.pieces > 0 ? p.slots.added : 0);
  Reader<T> keys = {in.k, p.append.new_keys, in.key_size}, values = {in.v, p.append.new_values, in.value_size};
  keys.seek({found.home, found.visited.first + begin}, found.head);
  values.seek({found.home, found.visited.first + begin}, found.head);
  OwnRows<T, false> q = {shared.q};
  if (begin < end) {
    keys.copy(shared.k, p.slots, found, begin, end - begin, first_new);
    q.start(in.q, in.key_size, in, found);
    copy_commit();
    if constexpr (kDecodes) values.copy(shared.v, p.slots, found, begin, end - begin, first_new);
  }
  if (__builtin_expect(p.splits == 1 || only_admits, false)) {
    found.is_refused = admit<kDecodes>(p, found);
    if (only_admits && threadIdx.x == 0 && found.head == 0 && found.rows.first == 0) {
      p.refusals[found.batch] = found.is_refused;
    }
    if (only_admits) return;
  }
  const Work& work = set_aside(shared.work, found);

  typename T::Sums sums = {};
  Softmax<T> softmax;
#pragma unroll 1
  for (int first = begin; first < end; first += T::kStep) {
    const int next = first + T::kStep;
    copy_wait<kDecodes ? 1 : 0>();
    sync_block();
    if constexpr (!kDecodes) values.copy(shared.v, p.slots, work, first, end - first, first_new);
    typename T::Scores scores;
    q.multiply(scores, shared.k, in.key_size);

    if constexpr (!kDecodes) copy_wait<0>();
    sync_block();
    next < end ? keys.copy(shared.k, p.slots, work, next, end - next, first_new) : copy_commit();
    q.complete(scores);
    shape_scores<T>(scores, in);
    bias_scores<T, false>(scores, in, work, {first, 0});
    mask_scores<T, false>(scores, in, work, sight, first);
    softmax.step(scores, sums, in.outer, [&]() __attribute__((always_inline)) {
      if constexpr (kDecodes) copy_wait<1>(), sync_block();
      Dropout<T, false>(in, work, {first, 0}).apply(scores, in);
      add_weighted(sums, scores, shared.v, in.value_size);
    });
    if (kDecodes && next < end) sync_block(), values.copy(shared.v, p.slots, work, next, end - next, first_new);
  }

  const int64_t batch = int64_t{work.split} * in.sequences + work.batch;
#pragma unroll
  for (int r = 0; r < T::kLaneRows; ++r) {
    const float total = row_sum(work.is_refused ? kNaN : softmax.total[r]);
    if (T::lane_row(r) >= work.rows.count) continue;
    const QueryRow row = query_row(in, work, T::lane_row(r));
    float factor = inverse_or_zero(total), lse = total == 0.0f ? kInfinity : log_sum(softmax.top[r], total, in.outer);
    if constexpr (T::kDrops) factor *= in.kept_scale;
    // The first part takes the sink.
    if (T::kSinks && p.sinks.data && work.split == 0)
      factor *= add_sink(lse, load_float(p.sinks.data, row.head, p.sinks.dtype));
    if (p.lse && lane_index() % 4 == 0 && T::slice() == 0) p.lse[head_major(in, batch, row)] = lse;
    if (p.splits == 1) {
      store_row<T::kDtype>(p.o, token_major(in, batch, row), in.value_size, sums, r, factor, T::first_column());
    } else if (lse != kInfinity) {  // the merge does not read a part that saw no key
      store_row<kFloat32>(p.o, token_major(in, batch, row), in.value_size, sums, r, factor, T::first_column());
    }
  }
}

// With `Varied` it has ALiBi and dropout.
template <int Dtype, int Size, bool Varied = false>
SENNIT_DEVICE void forward(const AttendParams& p) {
  if constexpr (Size == kWideSize) {
    using T = WideTiling<Dtype, kForwardSlices, Dtype == kFloat32 ? 16 : 32, Varied>;
    static_assert(sizeof(ForwardShared<T>) <= kWideBytes);
    attend<T>(p);
  } else {
    attend<Tiling<Dtype, Size, kForwardOwn, kForwardStep, Varied>>(p);
  }
}

// With `Varied` it has ALiBi and sinks.
template <int Dtype, int Size, bool Varied = false>
SENNIT_DEVICE void decode(const AttendParams& p) {
  attend<Tiling<Dtype, Size, kDecodeOwn, kDecodeStep, Varied>>(p);
}

}  // namespace sennit::attention::portable
