// T and P of a step of 16 tokens. They are found in fp32, and stored as the sums of two bf16 blocks.
#pragma once

#include "delta_rule/portable/chunked/strip_walk.cuh"
#include "delta_rule/precise/params.cuh"
#include "tiles/split_block.cuh"

namespace sennit::delta_rule::portable {

constexpr int kStep = 16;
constexpr int kStepsInChunk = kPortableChunk / kStep;

// These turn the rows of a step's operands into those of Qs, Ks and Ws, from the step's start and to its end.
struct alignas(16) StepFactors {
  TokenVector q_read, k_read, write;
};

// Loads a block of a step's rows, which are the sum of their parts, as a right operand. Returns whether y has two.
template <bool Transposed, class Rows, int Parts>
SENNIT_DEVICE bool load_parts(SplitBlock& y, const Rows (&rows)[Parts], int step, int c, const Recurrence&) {
#pragma unroll
  for (int part = 0; part < Parts; ++part) {
    Fragment& to = part ? y.low : y.high;
    Transposed ? load_right_transposed(to, rows[part], step, c) : load_right(to, rows[part], step, c);
  }
  return Parts == 2;
}

// Whether a loop over 16 blocks of channels may end at this one.
SENNIT_DEVICE bool ends_before(int c, const Recurrence& in) { return c == 8 && in.key_size <= kMostKeys; }

// Rounds one row of a block and stores it. What the rounding lost stays in x.
SENNIT_DEVICE void shed_row(StoredBlock& block, int row, float (&x)[16]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Vector<uint32_t, 4> pairs;
#pragma unroll
    for (int p = 0; p < 4; ++p) {
      float &first = x[8 * half + 2 * p], &second = x[8 * half + 2 * p + 1];
      pairs.at[p] = pack_bf16(first, second);
      first -= low_bf16(pairs.at[p]), second -= high_bf16(pairs.at[p]);
    }
    *reinterpret_cast<Vector<uint32_t, 4>*>(&block.pairs[row / 8 + 2 * half][row % 8 * 4]) = pairs;
  }
}

// A square in fp32, and then in its place the split one.
union Square {
  float entries[kStep][kStep];
  StoredBlock parts[2];

  template <bool Transposed>
  SENNIT_DEVICE SplitBlock right() const {
    SplitBlock y;
    if constexpr (Transposed) {
      load_right_transposed(y.high, parts[0]), load_right_transposed(y.low, parts[1]);
    } else {
      load_right(y.high, parts[0]), load_right(y.low, parts[1]);
    }
    return y;
  }
};

struct StepSquares {
  Square inverse, scores;

  SENNIT_DEVICE void set(int element, float of_P, float of_A) {
    scores.entries[row_of(element)][column_of(element)] = of_P;
    inverse.entries[row_of(element)][column_of(element)] = of_A;
  }

  // One warp turns the entries of A below the diagonal into T, and those of P up to the diagonal into P. Half of its
  // lanes find a row of each.
  SENNIT_DEVICE void finish() {
    const int row = lane_index() % kStep;
    const bool inverts = lane_index() < kStep;
    float x[kStep], own[kStep];
#pragma unroll
    for (int j = 0; j < kStep; ++j) x[j] = j == row ? 1.0f : 0.0f;
#pragma unroll
    for (int i = kStep - 1; i > 0; --i) {
      float A[kStep];
      read_floats(A, inverse.entries[i]);
#pragma unroll
      for (int j = i - 1; j >= 0; --j) x[j] = fmaf(-x[i], A[j], x[j]);
    }
    read_floats(own, scores.entries[row]);
#pragma unroll
    for (int j = 0; j < kStep; ++j) x[j] = j > row ? 0.0f : inverts ? x[j] : own[j];
    sync_warp();
    for (StoredBlock& part : (inverts ? inverse : scores).parts) shed_row(part, row, x);
  }
};

}  // namespace sennit::delta_rule::portable
