// The two products of attention, for the rows that one warp owns. 16-bit inputs use the tensor cores. fp32 uses plain
// multiply-adds and leaves its results in the same registers, so everything else is written once.
#pragma once

#include "attention/portable/matrix.cuh"
#include "tiles/runs.cuh"

namespace sennit::attention::portable {

template <int Dtype>
SENNIT_DEVICE void multiply_halves(Block& sum, const Fragment& x, const Fragment& y) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if constexpr (Dtype == kBFloat16) {
      mma(sum + 4 * half, x, y[2 * half], y[2 * half + 1]);
    } else {
      mma_fp16(sum + 4 * half, x, y[2 * half], y[2 * half + 1]);
    }
  }
}

// Whether the 64 columns from `block` on can be skipped. Only long rows are worth the branch, and not where warps
// share a row, since they wait for the first.
template <class T>
SENNIT_DEVICE bool is_padding(int block, int width) {
  return T::kSlices == 1 && block * 16 * T::kElementBytes >= 256 && 16 * block >= width;
}

// The rows that a block owns, in shared memory.
template <class T>
struct SharedRows {
  const Matrix<T, T::kOwn>& rows;

  static SENNIT_DEVICE int warp_row() { return T::kWarps == 1 ? 0 : threadIdx.x / 32 * 16 * T::kRowBlocks; }

  SENNIT_DEVICE void get(float (&x)[4], int r, int piece) const {
    read_floats(x, reinterpret_cast<const float*>(&rows.at(warp_row() + threadIdx.x % 32 / 4, piece) + 64 * r));
  }

  SENNIT_DEVICE void get(Fragment& x, int m, int k) const {
    const int lane = threadIdx.x % 32;
    load_matrices(x, rows.address(warp_row() + lane % 16, lane / 16, 16 * m, 2 * k));
  }
};

// scores = own visited^T, over `width` columns in at most so many blocks
template <int Blocks, class T, class Own>
SENNIT_DEVICE void find_scores(typename T::Scores& scores, const Own& own, const Matrix<T, T::kStep>& visited,
                               int width) {
  for_elements(scores, [](float& x, int, int, int) { x = 0.0f; });
  const int lane = threadIdx.x % 32;
  if constexpr (T::kDtype == kFloat32) {
#pragma unroll 1
    for (int piece = 0; piece < width / 4; ++piece) {
      float x[T::kLaneRows][4], y[4 * T::kStepBlocks][4];
#pragma unroll
      for (int r = 0; r < T::kLaneRows; ++r) own.get(x[r], r, piece);
#pragma unroll
      for (int c = 0; c < 4 * T::kStepBlocks; ++c) {
        read_floats(y[c], reinterpret_cast<const float*>(&visited.at(lane % 4 * 2 + c % 2, piece) + c / 2 * 64));
      }
      for_elements(scores,
                   [&](float& sum, int r, int block, int e) { sum += dot(x[r], y[4 * block + own_column(e)]); });
    }
  } else {
#pragma unroll
    for (int k = 0; k < Blocks; ++k) {
      if (k % 4 == 0 && is_padding<T>(k, width)) break;
      Fragment x[T::kRowBlocks], y;
#pragma unroll
      for (int m = 0; m < T::kRowBlocks; ++m) own.get(x[m], m, k);
#pragma unroll
      for (int n = 0; n < T::kStepBlocks; ++n) {
        load_matrices(y, visited.address(lane % 8 + lane / 16 * 8, lane / 8 % 2, 16 * n, 2 * k));
#pragma unroll
        for (int m = 0; m < T::kRowBlocks; ++m) multiply_halves<T::kDtype>(scores[m][n], x[m], y);
      }
    }
  }
}

// In fp32 the four lanes that share a row take turns to hand out their weights.
template <class T>
SENNIT_DEVICE void add_weighted_exactly(typename T::Sums& sums, const typename T::Scores& weights,
                                        const Matrix<T, T::kStep>& visited, int width) {
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int turn = 0; turn < 8; ++turn) {
    float w[2 * T::kStepBlocks][T::kLaneRows];  // of the rows `turn`, `turn` + 8 and so on
#pragma unroll
    for (int i = 0; i < 2 * T::kStepBlocks * T::kLaneRows; ++i) {
      const int k = i / T::kLaneRows, r = i % T::kLaneRows, e = k % 2 * 4 + r % 2 * 2;
      const float even = weights[r / 2][k / 2][e], odd = weights[r / 2][k / 2][e + 1];
      w[k][r] = shuffle(turn % 2 ? odd : even, (lane & ~3) + turn / 2);
    }
#pragma unroll
    for (int n = 0; n < 2 * T::kColumnBlocks; ++n) {
      if (n % 8 == 0 && is_padding<T>(n / 2, width)) break;
#pragma unroll
      for (int k = 0; k < 2 * T::kStepBlocks; ++k) {
        const Piece* piece = &visited.at(turn, 2 * n % 8 + lane / 2 % 2) + n / 4 * 8 * T::kStep + 64 * k;
        const auto y = reinterpret_cast<const Vector<float, 2>*>(piece)[lane % 2];
#pragma unroll
        for (int i = 0; i < 2 * T::kLaneRows; ++i) {
          float& sum = sums[i / 4][n / 2][n % 2 * 4 + i % 4];
          sum = fmaf(w[k][i / 2], y.at[i % 2], sum);
        }
      }
    }
  }
}

template <class T>
using PackedWeights = Fragment[T::kStepBlocks][T::kRowBlocks];

template <class T>
SENNIT_DEVICE void pack_weights(PackedWeights<T>& x, const typename T::Scores& weights) {
#pragma unroll
  for (int i = 0; i < 4 * T::kRowBlocks * T::kStepBlocks; ++i) {
    const int k = i / 4 / T::kRowBlocks, m = i / 4 % T::kRowBlocks, pair = i % 4;
    x[k][m][pair] = pack_pair<T::kDtype>(weights[m][k][2 * pair], weights[m][k][2 * pair + 1]);
  }
}

template <class T>
SENNIT_DEVICE void add_packed(typename T::Sums& sums, const PackedWeights<T>& x, const Matrix<T, T::kStep>& visited,
                              int width) {
  const int lane = threadIdx.x % 32;
  Fragment y;
#pragma unroll
  for (int first = 0; first < T::kColumnBlocks; first += 4) {
    if (is_padding<T>(first, width)) break;
#pragma unroll
    for (int i = 0; i < 4 * T::kStepBlocks; ++i) {
      const int k = i / 4, n = first + i % 4;
      load_matrices_transposed(y, visited.address(lane % 16, lane / 16, 16 * k, 2 * n));
#pragma unroll
      for (int m = 0; m < T::kRowBlocks; ++m) multiply_halves<T::kDtype>(sums[m][n], x[k][m], y);
    }
  }
}

// sums += weights visited, for the warp's slice
template <class T>
SENNIT_DEVICE void add_weighted(typename T::Sums& sums, const typename T::Scores& weights,
                                const Matrix<T, T::kStep>& visited, int width) {
  if constexpr (T::kDtype == kFloat32) {
    add_weighted_exactly(sums, weights, visited.from(T::first_column()), width - T::first_column());
  } else {
    PackedWeights<T> x;
    pack_weights<T>(x, weights);
    add_packed(sums, x, visited.from(T::first_column()), width - T::first_column());
  }
}

}  // namespace sennit::attention::portable
