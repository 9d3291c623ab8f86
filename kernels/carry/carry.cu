// S <- M S + H, step after step. Columns of a state are independent, so a block takes a few of them, and a warp keeps 16
// or 32 rows of those. Products are on the tensor cores, with 16 bits of each factor.
#include "carry/params.cuh"
#include "primitives/barrier.cuh"
#include "tiles/split_block.cuh"

namespace sennit::carry {

constexpr int kWarps = kCarryThreads / 32, kParts = kCarryColumns / 16;

// The block's columns of the state, transposed, by step parity, block of rows, part and lane.
using CarryShared = SplitBlock[2][kCarryMostRows / 16][kParts][32];
static_assert(sizeof(CarryShared) <= kCarrySharedBytes);

// One head of one row of the batch.
struct Chain {
  const CarryParams& p;
  int batch = blockIdx.x / p.heads, head = blockIdx.x % p.heads;

  SENNIT_DEVICE int step_at(int turn) const { return p.reverse ? p.steps - 1 - turn : turn; }
  SENNIT_DEVICE bool linked(int step) const { return !p.links || p.links[int64_t(step) * p.heads + head]; }
  SENNIT_DEVICE const float* of(const Matrices& x, int step) const {
    return x.data + batch * x.batch + step * x.step + head * x.head;
  }

  // Where the state goes before a turn, or after the last.
  SENNIT_DEVICE float* result(int turn) const {
    const int64_t size = p.rows * p.columns;
    if (turn == p.steps) return p.leaving + blockIdx.x * size;
    return p.entering + ((int64_t(batch) * p.steps + step_at(turn)) * p.heads + head) * size;
  }
};

// The block at (row, column) of a matrix. What lies outside that is 0.
SENNIT_DEVICE void read_block(Block& x, const float* matrix, const Matrices& strides, int row, int column, int rows,
                              int columns, bool paired = false) {
  row += row_of(0), column += column_of(0);
  const float* own = matrix + row * strides.row + column * strides.column;
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    const int down = pair % 2 * 8, along = pair / 2 * 8, left = row + down < rows ? columns - column - along : 0;
    const float* first = own + down * strides.row + along * strides.column;
    Vector<float, 2> both = {};
    if (paired) {
      if (left > 0) both = *reinterpret_cast<const Vector<float, 2>*>(first);
    } else {
      if (left > 0) both.at[0] = first[0];
      if (left > 1) both.at[1] = first[strides.column];
    }
    x[2 * pair] = both.at[0], x[2 * pair + 1] = both.at[1];
  }
}

SENNIT_KERNEL(kCarryThreads, 1) carry_through_matrices(SENNIT_PARAMS(CarryParams) p) {
  CarryShared& shared = shared_memory<CarryShared>();
  const Chain chain{p};
  const int warp = warp_index(), lane = lane_index(), first_column = blockIdx.y * kCarryColumns;
  const int blocks = (p.rows + 15) / 16;
  // Each turn finds the state that enters its step, from the one that the turn before has left in shared memory.
#pragma unroll 1
  for (int turn = 0; turn <= p.steps; ++turn) {
    const int step = turn ? chain.step_at(turn - 1) : 0;
    const bool linked = turn > 0 && chain.linked(step);
    const Matrices& source = turn ? p.added : p.first;
#pragma unroll 1
    for (int block = warp; block < blocks; block += kWarps) {
      Block state[kParts];
#pragma unroll
      for (int c = 0; c < kParts; ++c)
        read_block(state[c], chain.of(source, step), source, 16 * block, first_column + 16 * c, p.rows, p.columns);
#pragma unroll 1
      for (int first = 0; linked && first < blocks; first += 8) {
        Block weights[8];
        const auto read = [&](bool paired) {
#pragma unroll
          for (int i = 0; i < 8; ++i)
            read_block(weights[i], chain.of(p.transitions, step), p.transitions, 16 * block, 16 * (first + i), p.rows,
                       p.rows, paired);
        };
        p.paired ? read(true) : read(false);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          if (first + i >= blocks) break;
          SplitBlock split;
          split.assign(weights[i]);
#pragma unroll
          for (int c = 0; c < kParts; ++c) {
            const SplitBlock earlier = shared[~turn & 1][first + i][c][lane];
            multiply(state[c], split, earlier);
          }
        }
      }
      float* result = chain.result(turn);
#pragma unroll
      for (int c = 0; c < kParts; ++c) {
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          const int row = 16 * block + row_of(e), column = first_column + 16 * c + column_of(e);
          if (row < p.rows && column < p.columns) result[row * p.columns + column] = state[c][e];
          if (row >= p.rows) state[c][e] = 0.0f;
        }
        SplitBlock split;
        split.assign(state[c]);
        shared[turn & 1][block][c][lane] = split.transposed();
      }
    }
    sync_block();
  }
}

// The same where M is a number. A thread takes an element.
SENNIT_KERNEL(kCarryThreads, 1) carry_through_numbers(SENNIT_PARAMS(CarryParams) p) {
  const Chain chain{p};
  const int index = blockIdx.y * kCarryThreads + threadIdx.x, row = index / p.columns, column = index % p.columns;
  if (row >= p.rows) return;
  const auto own = [&](const Matrices& x, int step) { return chain.of(x, step)[row * x.row + column * x.column]; };
  float state = own(p.first, 0);
  // The loads of several steps go first, so that none waits for a store.
  constexpr int kAtOnce = 8;
#pragma unroll 1
  for (int first = 0; first < p.steps; first += kAtOnce) {
    float factors[kAtOnce], added[kAtOnce];
    bool linked[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int step = chain.step_at(min(first + i, p.steps - 1));
      factors[i] = *chain.of(p.transitions, step), added[i] = own(p.added, step), linked[i] = chain.linked(step);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i >= p.steps) break;
      chain.result(first + i)[index] = state;
      state = linked[i] ? fmaf(factors[i], state, added[i]) : added[i];
    }
  }
  chain.result(p.steps)[index] = state;
}

}  // namespace sennit::carry
