// Moves a [K, V] state between global memory and the accumulators, where each of eight warps holds 16 rows.
#pragma once

#include "delta_rule/hopper/params.cuh"
#include "tiles/fragment.cuh"

namespace sennit::delta_rule::hopper {

template <class T>
struct StateView {
  T* data;  // null if there is no state
  bool values_first;

  // Calls visit(first, second, block, pair) for each pair of neighbouring values that this lane holds.
  template <class Visit>
  SENNIT_DEVICE void for_pairs(int warp, Visit visit) const {
    const int row = 16 * warp + row_of(0), column = column_of(0);
    if (values_first) {
      T* own = data + column * kHeadSize + row;
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        T* first = own + i / 2 * 8 * kHeadSize + i % 2 * 8;
        visit(first[0], first[kHeadSize], i / 4, i % 4);
      }
    } else {
      T* own = data + row * kHeadSize + column;
      own = static_cast<T*>(__builtin_assume_aligned(own, 2 * sizeof(T)));
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        T* first = own + i / 2 * 8 + i % 2 * 8 * kHeadSize;
        visit(first[0], first[1], i / 4, i % 4);
      }
    }
  }
};

template <class T>
SENNIT_DEVICE StateView<T> caller_state(T* states, int64_t index, bool values_first) {
  return {states ? states + index * kStateSize : nullptr, values_first};
}

template <class T>
SENNIT_DEVICE StateView<T> own_state(T* states, int64_t index) {
  return {states + index * kStateSize, false};
}

// No state counts as zeros.
SENNIT_DEVICE void load_state(Block (&state)[8], StateView<const float> from, int warp) {
#pragma unroll
  for (int i = 0; i < 8; ++i) fill(state[i], 0.0f);
  if (!from.data) return;
  from.for_pairs(
      warp, [&](float first, float second, int i, int p) { state[i][2 * p] = first, state[i][2 * p + 1] = second; });
}

SENNIT_DEVICE void scale_state(Block (&state)[8], float first_row, float second_row) {
#pragma unroll
  for (int i = 0; i < 64; ++i) state[i / 8][i % 8] *= own_row(i) ? second_row : first_row;
}

// Runs a rare step that needs many registers, with half of the state in local memory. Left to itself, the compiler
// would make room by spilling on the usual path too.
template <class Step>
SENNIT_DEVICE void with_state_aside(Block (&state)[8], Step step) {
  volatile float aside[32];
#pragma unroll
  for (int i = 0; i < 32; ++i) aside[i] = state[i / 8][i % 8];
  step();
#pragma unroll
  for (int i = 0; i < 32; ++i) state[i / 8][i % 8] = aside[i];
}

SENNIT_DEVICE void store_state(StateView<float> to, int warp, const Block (&state)[8]) {
  if (!to.data) return;
  to.for_pairs(
      warp, [&](float& first, float& second, int i, int p) { first = state[i][2 * p], second = state[i][2 * p + 1]; });
}

}  // namespace sennit::delta_rule::hopper
