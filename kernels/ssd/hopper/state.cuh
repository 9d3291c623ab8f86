// A slab's [64, N] state in a warpgroup's accumulators, and its ways to and from global memory.
#pragma once

#include "ssd/hopper/params.cuh"
#include "tiles/fragment.cuh"
#include "tiles/runs.cuh"

namespace sennit::ssd::hopper {

// One product covers at most 128 columns, so the widest state has two parts.
template <int Slices>
struct State {
  static constexpr int kSize = Slices * kWidth, kParts = Slices == 4 ? 2 : 1, kBlocks = kSize / 16 / kParts;
  Block parts[kParts][kBlocks];

  // Calls visit(first, second, offset) for each pair of neighbours that this lane holds in the first `rows` rows.
  // `offset` is the pair's place in a dense state.
  template <class Visit>
  SENNIT_DEVICE void for_pairs(int warp, int rows, Visit visit) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 16 * warp + row_of(2 * half);
      const int64_t own = row * kSize + column_of(0);
      if (row >= rows) continue;
#pragma unroll
      for (int i = 0; i < kSize / 8; ++i) {
        float* pair = parts[i / 2 / kBlocks][i / 2 % kBlocks] + 4 * (i % 2) + 2 * half;
        visit(pair[0], pair[1], own + 8 * i);
      }
    }
  }

  // Calls visit(first, i) for this lane's run i of four registers.
  template <class Visit>
  SENNIT_DEVICE void for_quads(Visit visit) {
#pragma unroll
    for (int i = 0; i < kSize / 8; ++i) visit(parts[i / 2 / kBlocks][i / 2 % kBlocks] + 4 * (i % 2), i);
  }

  template <class Change>
  SENNIT_DEVICE void change(Change change) {
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) change(parts[i / 8 / kBlocks][i / 8 % kBlocks][i % 8]);
  }

  SENNIT_DEVICE void clear() {
    change([](float& x) { x = 0.0f; });
  }

  SENNIT_DEVICE void scale(float factor) {
    change([=](float& x) { x *= factor; });
  }

  SENNIT_DEVICE void add(const float* from, int warp, int rows) {
    for_pairs(warp, rows, [=](float& first, float& second, int64_t offset) {
      const auto pair = *reinterpret_cast<const Vector<float, 2>*>(from + offset);
      first += pair.at[0], second += pair.at[1];
    });
  }

  template <int Dtype>
  SENNIT_DEVICE void store(void* to, int64_t start, int warp, int rows) {
    for_pairs(warp, rows, [=](float first, float second, int64_t offset) {
      store_run(to, start + offset, Dtype, {first, second});
    });
  }
};

}  // namespace sennit::ssd::hopper
