// The rows that a block owns, as the left factor of its scores.
//
// Up to head size 256 they lie in shared memory. Above that, a warp's registers cannot hold a row of sums, so several
// warps take a slice of the columns each. Shared memory then has room only for the visited rows: a warp keeps half of
// each own row in registers, or in fp32 reads it through the cache. Pairs of warps add up their halves of a product,
// and in the backward two pairs, one for each product, also trade their sums. Each warp then finds all the weights.
#pragma once

#include "attention/portable/products.cuh"
#include "attention/portable/work.cuh"

namespace sennit::attention::portable {

template <class T, bool OwnsKeys>
SENNIT_DEVICE const uint8_t* own_address(const TokenRows& from, const PortableAttention& in, const Work& work,
                                         int row) {
  if constexpr (OwnsKeys) {
    return cache::row_address(from, T::kElementBytes, {work.batch, work.own.first + work.rows.first + row}, work.head);
  }
  const QueryRow query = query_row(in, work, row);
  return cache::row_address(from, T::kElementBytes, {work.batch, query.token}, query.head);
}

template <class T, bool OwnsKeys>
SENNIT_DEVICE void copy_own_rows(Matrix<T, T::kOwn>& to, const TokenRows& from, int width, const PortableAttention& in,
                                 const Work& work) {
  gather_rows(to, work.rows.count, width, true, [&](int row) { return own_address<T, OwnsKeys>(from, in, work, row); });
}

// `Room` is what it needs of shared memory. start() begins to fetch the rows. After multiply() and then a barrier of
// the block, complete() gives the scores.
template <class T, bool OwnsKeys, bool Sliced = (T::kSlices > 1)>
struct OwnRows {
  using Room = Matrix<T, T::kOwn>;
  Room& room;

  SENNIT_DEVICE void start(const TokenRows& from, int width, const PortableAttention& in, const Work& work) {
    copy_own_rows<T, OwnsKeys>(room, from, width, in, work);
  }

  SENNIT_DEVICE void multiply(typename T::Scores& scores, const Matrix<T, T::kStep>& visited, int width) const {
    find_scores<T::kColumnBlocks>(scores, SharedRows<T>{room}, visited, width);
  }

  SENNIT_DEVICE void complete(typename T::Scores&) const {}
};

template <class T, bool OwnsKeys>
struct OwnRows<T, OwnsKeys, true> {
  static_assert(T::kRowBlocks == 1);
  static constexpr int kRuns = 2 * T::kStepBlocks, kHalf = kWideSize / 2;
  struct alignas(128) Room {
    Vector<float, 4> parts[T::kWarps][kRuns][32];
  };
  Room& room;
  const uint8_t* rows[2];
  Fragment held[kHalf / 16];

  static SENNIT_DEVICE int first_column() { return threadIdx.x / 32 % 2 * kHalf; }

  // The last row stands in for those past it, whose results nobody stores.
  SENNIT_DEVICE void start(const TokenRows& from, int width, const PortableAttention& in, const Work& work) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      rows[r] = own_address<T, OwnsKeys>(from, in, work, min(T::lane_row(r), work.rows.count - 1));
      rows[r] += first_column() * T::kElementBytes;
    }
    if constexpr (T::kDtype != kFloat32) {
#pragma unroll
      for (int i = 0; i < kHalf / 4; ++i) {
        const uint32_t* pairs = reinterpret_cast<const uint32_t*>(rows[i % 2]) + lane_index() % 4;
        held[i / 4][i % 4] = i / 2 * 8 < width - first_column() ? pairs[i / 2 * 4] : 0;
      }
    }
  }

  SENNIT_DEVICE void get(float (&x)[4], int r, int piece) const {
    read_floats(x, reinterpret_cast<const float*>(rows[r]) + 4 * piece);
  }

  SENNIT_DEVICE void get(Fragment& x, int, int k) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = held[k][i];
  }

  SENNIT_DEVICE void multiply(typename T::Scores& scores, const Matrix<T, T::kStep>& visited, int width) const {
    find_scores<kHalf / 16>(scores, *this, visited.from(first_column()), min(width - first_column(), kHalf));
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const float* run = &scores[0][i / 2][i % 2 * 4];
      room.parts[threadIdx.x / 32][i][threadIdx.x % 32] = {run[0], run[1], run[2], run[3]};
    }
  }

  // Addition commutes, so all warps get the same bits.
  SENNIT_DEVICE void complete(typename T::Scores& scores) const { add_part(scores, 1); }

  // The product of the other pair.
  SENNIT_DEVICE void fetch_other(typename T::Scores& scores) const {
    for_elements(scores, [](float& x, int, int, int) { x = -0.0f; });
    add_part(scores, 2), add_part(scores, 3);
  }

  SENNIT_DEVICE void add_part(typename T::Scores& scores, int other) const {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const Vector<float, 4> part = room.parts[(threadIdx.x / 32) ^ other][i][threadIdx.x % 32];
#pragma unroll
      for (int e = 0; e < 4; ++e) scores[0][i / 2][i % 2 * 4 + e] += part.at[e];
    }
  }
};

}  // namespace sennit::attention::portable
