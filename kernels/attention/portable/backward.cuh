// Attention's backward, as two passes of the same walk. In one a block owns query rows and visits keys. In the other it
// owns keys and visits the queries of every head of the group, and all the matrices below are transposed.
//   P = exp(Q K^T - lse)      dS = P (dO V^T - delta)      dQ += dS K      dK += dS^T Q      dV += P^T dO
// That takes seven products where five would do. In return every gradient is summed in one thread's registers in a
// fixed order and rounded once: there are no atomics and no fp32 copy of dQ, and P and dS never leave the registers.
//
// At head size 256, dK and dV do not fit a thread together, and each has a pass of its own.
#pragma once

#include "attention/portable/own.cuh"
#include "attention/portable/terms.cuh"

namespace sennit::attention::portable {

enum Gradients { kDq, kDk, kDv, kDkAndDv };

// The visited rows have one buffer for each of their two tensors, and one is filled while the other is used. `early`
// enters a step's first product, and `late` its last. They are V and K for dQ, dO and Q for dK, and Q and dO for dV
// alone.
//
// Warps that share their rows take the first two products at once. In 16 bits they have two buffers for each tensor.
template <class T, class Own>
struct BackwardShared {
  static constexpr int kStages = T::kSlices > 1 && T::kElementBytes* T::kStep == 32 ? 2 : 1;
  typename Own::Room own[T::kSlices > 1 ? 1 : 2];
  Matrix<T, T::kStep> early[kStages];
  Matrix<T, T::kStep> late[kStages];
  Vector<RowStatistics, 2> statistics[T::kStep / 2];  // of the visited queries
  Work work;
};

// Turns scores into P, and dO V^T into dS without the scale. statistics(r, block, e) belong to an element's query.
template <class T, Gradients Wanted, class Statistics, class Mask>
SENNIT_DEVICE void find_weights(typename T::Scores& scores, typename T::Scores& slopes, const PortableAttention& in,
                                Statistics statistics, Mask mask) {
  auto score = [&](int r, int block, int e) -> float& { return scores[r / 2][block][e]; };
  shape_scores<T>(scores, in);
  if constexpr (Wanted != kDv) {
    for_elements(slopes, [&](float& x, int r, int block, int e) { x -= statistics(r, block, e).delta; });
    if (in.shaping == kShapeCapped) {
      for_elements(
          slopes, [&](float& x, int r, int block, int e) { x *= fmaf(-score(r, block, e), score(r, block, e), 1.0f); });
    }
  }
  mask();
  for_elements(scores, [&](float& x, int r, int block, int e) {
    x = weight_of<0, T::kDtype == kFloat32>(x, in.outer, statistics(r, block, e).lse);
    if constexpr (Wanted != kDv) slopes[r / 2][block][e] *= x;
  });
}

template <class T, Gradients Wanted>
SENNIT_DEVICE void differentiate(const AttendBackwardParams& p) {
  constexpr bool kOwnsKeys = Wanted != kDq, kSliced = T::kSlices > 1;
  constexpr RowStatistics kAbsent = {kInfinity, 0.0f};
  const PortableAttention& in = p.problem;
  using Own = OwnRows<T, kOwnsKeys>;
  static_assert(sizeof(BackwardShared<T, Own>) <= kWideBytes);
  constexpr int kStages = BackwardShared<T, Own>::kStages;
  auto& shared = shared_memory<BackwardShared<T, Own>>();
  const Work found = find_work<T::kOwn, kOwnsKeys>(in, p.order);
  if (found.rows.count == 0) return;
  const Work& work = set_aside(shared.work, found);
  const Sight sight = sight_of<kOwnsKeys>(in, work);
  const int begin = sight.any.begin, end = sight.any.end;

  const TokenRows& early = Wanted == kDq ? in.v : Wanted == kDv ? in.q : p.d_o;
  const TokenRows& late = Wanted == kDq ? in.k : Wanted == kDv ? p.d_o : in.q;
  const int early_size = Wanted == kDv ? in.key_size : in.value_size;
  const int late_size = Wanted == kDv ? in.value_size : in.key_size;
  const int first_head = kOwnsKeys ? work.head * in.group : work.head;
  auto start_of = [&](const TokenRows& rows) {
    return thread_start<T>(cache::row_address(rows, T::kElementBytes, {work.batch, work.visited.first}, first_head),
                           rows.token_stride);
  };
  const uint8_t *early_start = start_of(early), *late_start = start_of(late);
  auto copy_early = [&](Step<T> step, int stage = 0) {
    if (step.first < begin) return;
    step.copy(shared.early[stage], early, early_start, early_size, end);
    if constexpr (kSliced) step.copy(shared.late[stage], late, late_start, late_size, end);
  };
  Own own_early = {shared.own[0]}, own_late = {shared.own[!kSliced]};
  // Of the warps that share a row, the second pair takes the second product in the place of the first.
  const bool takes_late = T::slice() >= 2;
  const int first_size = takes_late ? late_size : early_size;

  Step<T> step = Step<T>::start(sight.any);
  if (begin < end) {
    const TokenRows &first = Wanted == kDq ? p.d_o : Wanted == kDv ? in.k : in.v, &second = kOwnsKeys ? in.k : in.q;
    if constexpr (kSliced) copy_early(step);
    own_early.start(takes_late ? second : first, first_size, in, work);
    if constexpr (Wanted != kDv && !kSliced) own_late.start(second, late_size, in, work);
    if constexpr (!kSliced) copy_early(step);
  }
  RowStatistics of_rows[T::kLaneRows];
#pragma unroll
  for (int r = 0; r < T::kLaneRows; ++r) {
    of_rows[r] = kAbsent;
    if (kOwnsKeys || T::lane_row(r) >= work.rows.count) continue;
    of_rows[r] = p.statistics[head_major(in, work.batch, query_row(in, work, T::lane_row(r)))];
  }

  const int first_statistic = head_major(in, work.batch, {work.visited.first, first_head});

  typename T::Sums sums = {}, dv_sums = {};
  constexpr int kUnroll = T::kVaried ? 1 : kStages;
#pragma unroll kUnroll
  for (int stage = 0; step.first >= begin; stage = (stage + 1) % kStages) {
    const Step<T> next = step.next(kOwnsKeys ? in.group : 1);
    copy_wait<0>();
    sync_block();
    if constexpr (!kSliced) step.copy(shared.late[0], late, late_start, late_size, end);
    const int thread = thread_index();
    RowStatistics fetched = kAbsent;
    if (kOwnsKeys && thread < min(end - step.first, T::kStep)) {
      fetched = p.statistics[first_statistic + step.member * in.queries + step.first + thread];
    }
    typename T::Scores scores, slopes;
    own_early.multiply(Wanted == kDv ? scores : slopes, takes_late ? shared.late[stage] : shared.early[stage],
                       first_size);
    if constexpr (kStages > 1) copy_early(next, stage ^ 1);
    if (kOwnsKeys && thread < T::kStep) shared.statistics[thread / 2].at[thread % 2] = fetched;

    if constexpr (kSliced) {
      sync_block();
      own_early.complete(slopes), own_early.fetch_other(scores);
      for_elements(scores, [&](float& x, int, int block, int e) {
        const float own = slopes[0][block][e];
        slopes[0][block][e] = takes_late ? x : own, x = takes_late ? own : x;
      });
    } else {
      copy_wait<0>();
      sync_block();
      if constexpr (Wanted != kDkAndDv) copy_early(next);
      if constexpr (Wanted != kDv) own_late.multiply(scores, shared.late[0], late_size);
    }
    const Visit visit = {step.first, step.member};
    const Dropout<T, kOwnsKeys> dropout(in, work, visit);
    if constexpr (Wanted != kDv) dropout.apply(slopes, in, in.kept_scale);
    auto statistics = [&](int r, int block, int e) {
      if constexpr (!kOwnsKeys) return of_rows[r];
      const Vector<RowStatistics, 2> pair = shared.statistics[8 * block + e / 4 * 4 + threadIdx.x % 4];
      return pair.at[e % 2];
    };
    find_weights<T, Wanted>(scores, slopes, in, statistics, [&] {
      bias_scores<T, kOwnsKeys>(scores, in, work, visit);
      mask_scores<T, kOwnsKeys>(scores, in, work, sight, step.first);
    });
    if constexpr (Wanted == kDv || Wanted == kDkAndDv) dropout.apply(scores, in);
    if constexpr (Wanted == kDkAndDv) {
      add_weighted(dv_sums, scores, shared.early[stage], early_size);
      if constexpr (!kSliced) sync_block(), copy_early(next);
    }
    add_weighted(sums, Wanted == kDv ? scores : slopes, shared.late[stage], late_size);
    if constexpr (kSliced && kStages == 1) sync_block(), copy_early(next);
    step = next;
  }

#pragma unroll
  for (int r = 0; r < T::kLaneRows; ++r) {
    const int row = T::lane_row(r);
    if (row >= work.rows.count) continue;
    const int64_t index = kOwnsKeys ? key_index(p, work, row) : query_index(p, work.batch, query_row(in, work, row));
    void* gradient = Wanted == kDq ? p.dq : Wanted == kDv ? p.dv : p.dk;
    const float of_dv = T::kDrops ? in.kept_scale : 1.0f;
    store_row<T::kDtype>(gradient, index, late_size, sums, r, Wanted == kDv ? of_dv : p.scale, T::first_column());
    if constexpr (Wanted == kDkAndDv)
      store_row<T::kDtype>(p.dv, index, early_size, dv_sums, r, of_dv, T::first_column());
  }
}

// With `Varied` it has ALiBi and dropout.
template <int Dtype, int Size, Gradients Wanted, bool Varied = false>
SENNIT_DEVICE void backward(const AttendBackwardParams& p) {
  constexpr int kOwn = Wanted == kDq ? kQueriesOwn : kKeysOwn, kStep = Wanted == kDq ? kQueriesStep : kKeysStep;
  if constexpr (Size == kWideSize) {
    differentiate<WideTiling<Dtype, kBackwardSlices, 16, Varied>, Wanted>(p);
  } else {
    differentiate<Tiling<Dtype, Size, kOwn, kStep, Varied>, Wanted>(p);
  }
}

}  // namespace sennit::attention::portable
