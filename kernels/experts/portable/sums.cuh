// A block's sums for a tile of 128 x 128: on the tensor cores for 16-bit factors in whole pieces, and else with fp32
// multiply-adds. Each sum runs over its index in order.
#pragma once

#include "experts/portable/params.cuh"
#include "primitives/async_copy.cuh"
#include "primitives/barrier.cuh"
#include "tiles/elements.cuh"
#include "tiles/tile.cuh"

namespace sennit::experts::portable {

// The part of a matrix that belongs to a tile.
struct Window {
  const int32_t* tokens;  // null unless it is gathered
  int64_t first;
  int rows, width, pitch;

  // The element's index, or -1 where it counts as zero.
  SENNIT_DEVICE int64_t locate(int row, int column) const {
    if (row >= rows || column >= width) return -1;
    const int64_t stored = tokens ? tokens[first + row] : first + row;
    return stored < 0 ? -1 : stored * pitch + column;
  }
};

// A tile's three windows, and where it lies in the result's.
struct Windows {
  Window a, b, out;
  int top, left, depth;
};

// Copies 64 values of the summed index, from `inner` on, for 128 of the other, from `outer` on.
template <bool SumsRows>
SENNIT_DEVICE void copy_factor(Tile& tile, const void* data, const Window& window, int outer, int inner) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = threadIdx.x / 8 + i % 2 * 32, piece = threadIdx.x % 8, further = outer + i / 2 * 64;
    const int64_t at = window.locate((SumsRows ? inner : further) + row, (SumsRows ? further : inner) + 8 * piece);
    const uint16_t* from = static_cast<const uint16_t*>(data) + (at < 0 ? 0 : at);
    copy_async(piece_address(tile.panels[i / 2], 0, row, piece), from, at >= 0);
  }
}

// A warp has 64 rows and 32 columns.
template <int DType, int Form>
struct TensorSums {
  Block sums[4][2] = {};

  SENNIT_DEVICE void add(const Windows& w, DenseArray left, DenseArray right) {
    constexpr int kStages = kTensorBytes / (2 * sizeof(Tile));
    auto& stages = shared_memory<Tile[kStages][2]>();
    const int steps = (w.depth + 63) / 64, down = warp_index() / 4, across = warp_index() % 4;
    const auto copy_step = [&](int step) {
      if (step < steps) {
        copy_factor<Form == kOverRows>(stages[step % kStages][0], left.data, w.a, w.top, 64 * step);
        copy_factor<Form != kByTransposed>(stages[step % kStages][1], right.data, w.b, w.left, 64 * step);
      }
      copy_commit();
    };

    for (int step = 0; step < kStages - 1; ++step) copy_step(step);
    for (int step = 0; step < steps; ++step) {
      copy_wait<kStages - 2>();
      sync_block();
      copy_step(step + kStages - 1);
      if (w.top + 64 * down >= w.out.rows) continue;
      const Panel &a = stages[step % kStages][0].panels[down], &b = stages[step % kStages][1].panels[across / 2];
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        Fragment x, y[2];
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const int block = across % 2 * 2 + j;
          Form == kByTransposed ? load_right(y[j], b, block, k) : load_right_transposed(y[j], b, k, block);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          Form == kOverRows ? load_transposed(x, a, k, i) : load(x, a, i, k);
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            float* sum = sums[i][j / 2] + j % 2 * 4;
            const uint32_t low = y[j / 2][j % 2], high = y[j / 2][j % 2 + 2];
            DType == kBFloat16 ? mma(sum, x, low, high) : mma_fp16(sum, x, low, high);
          }
        }
      }
    }
    copy_wait<0>();
  }

  // Calls take(row, column, sum, the next column's sum) for even columns.
  template <class Take>
  SENNIT_DEVICE void each_pair(const Windows& w, Take take) const {
    const int top = w.top + warp_index() / 4 * 64, left = w.left + warp_index() % 4 * 32;
#pragma unroll
    for (int n = 0; n < 32; ++n) {
      const int i = n / 8, j = n / 4 % 2, e = n % 4 * 2;
      take(top + 16 * i + row_of(e), left + 16 * j + column_of(e), sums[i][j][e], sums[i][j][e + 1]);
    }
  }
};

// A thread has 8 x 8 results.
struct ScalarSums {
  const int form;
  float sums[8][8] = {};

  SENNIT_DEVICE void add(const Windows& w, DenseArray left, DenseArray right) {
    using Slab = Vector<float, 4>[kScalarDepth][kTileRows / 4 + 1];
    auto& [a, b] = shared_memory<Slab[2]>();
    const int down = threadIdx.x / 16, across = threadIdx.x % 16;
    const bool has_results = w.top + 8 * down < w.out.rows && w.left + 8 * across < w.out.width;
    for (int inner = 0; inner < w.depth; inner += kScalarDepth) {
      const auto copy = [&](Slab& slab, DenseArray factor, const Window& window, bool sums_rows, int outer) {
#pragma unroll 4
        for (int i = threadIdx.x; i < kScalarDepth * kTileRows; i += kProductThreads) {
          const int k = sums_rows ? i / kTileRows : i % kScalarDepth, n = sums_rows ? i % kTileRows : i / kScalarDepth;
          const int64_t at = sums_rows ? window.locate(inner + k, outer + n) : window.locate(outer + n, inner + k);
          slab[k][n / 4].at[n % 4] = at < 0 ? 0.0f : load_float(factor.data, at, factor.dtype);
        }
      };
      copy(a, left, w.a, form == kOverRows, w.top);
      copy(b, right, w.b, form != kByTransposed, w.left);
      sync_block();
#pragma unroll 2
      for (int k = 0; k < kScalarDepth && has_results; ++k) {
        const Vector<float, 4> x[] = {a[k][2 * down], a[k][2 * down + 1]};
        const Vector<float, 4> y[] = {b[k][2 * across], b[k][2 * across + 1]};
#pragma unroll
        for (int n = 0; n < 64; ++n)
          sums[n / 8][n % 8] = fmaf(x[n / 32].at[n / 8 % 4], y[n / 4 % 2].at[n % 4], sums[n / 8][n % 8]);
      }
      sync_block();
    }
  }

  // As for the tensor cores.
  template <class Take>
  SENNIT_DEVICE void each_pair(const Windows& w, Take take) const {
    const int top = w.top + threadIdx.x / 16 * 8, left = w.left + threadIdx.x % 16 * 8;
#pragma unroll
    for (int n = 0; n < 64; n += 2) take(top + n / 8, left + n % 8, sums[n / 8][n % 8], sums[n / 8][n % 8 + 1]);
  }
};

}  // namespace sennit::experts::portable
