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
  SENNIT_DEVICE int turns() const { return p.leaving ? p.steps : p.steps - 1; }
  // Whether a turn's step takes anything from the state before it.
  SENNIT_DEVICE bool linked(int turn) const {
    return (turn > 0 || p.first.data) && (!p.links || p.links[int64_t(step_at(turn)) * p.heads + head]);
  }
  SENNIT_DEVICE const float* of(const Matrices& x, int step) const {
    return x.data + batch * x.batch + step * x.step + head * x.head;
  }

  // Where the state goes before a turn, or after the last. It may be null.
  SENNIT_DEVICE float* result(int turn) const {
    const int64_t size = p.rows * p.columns;
    if (turn == p.steps) return p.leaving ? p.leaving + blockIdx.x * size : nullptr;
    if (!p.entering) return nullptr;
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

// `Whole` is for 128 rows and whole slabs, with M's columns or rows dense. A warp then loads its M a turn ahead.
template <bool Whole>
SENNIT_DEVICE void carry(const CarryParams& p) {
  CarryShared& shared = shared_memory<CarryShared>();
  const Chain chain{p};
  const int warp = warp_index(), lane = lane_index(), first_column = blockIdx.y * kCarryColumns;
  const int rows = Whole ? 128 : p.rows, columns = Whole ? 1 << 30 : p.columns, blocks = (rows + 15) / 16;
  Block weights[8];
  const auto read_weights = [&](int turn, int block, int first) {
    const float* M = chain.of(p.transitions, chain.step_at(turn));
    const auto read = [&](Matrices strides, bool paired) {
#pragma unroll
      for (int i = 0; i < 8; ++i) read_block(weights[i], M, strides, 16 * block, 16 * (first + i), rows, rows, paired);
    };
    if (!Whole) return read(p.transitions, false);
    p.transitions.column == 1 ? read({nullptr, 0, 0, 0, 128, 1}, true) : read({nullptr, 0, 0, 0, 1, 128}, false);
  };
  // Each turn leaves in shared memory the state that enters the next. Turn -1 only reads the first.
#pragma unroll 1
  for (int turn = -1; turn < chain.turns(); ++turn) {
    const bool linked = turn >= 0 && chain.linked(turn);
    const Matrices& source = turn >= 0 ? p.added : p.first;
#pragma unroll 1
    for (int block = Whole ? warp & 7 : warp; block < blocks; block += kWarps) {
      Block added[kParts] = {}, state[kParts] = {};
#pragma unroll
      for (int c = 0; c < kParts && source.data; ++c) {
        read_block(added[c], chain.of(source, turn >= 0 ? chain.step_at(turn) : 0), source, 16 * block,
                   first_column + 16 * c, rows, columns);
      }
#pragma unroll 1
      for (int first = 0; first < blocks; first += 8) {
        SplitBlock split[8];
        if (!Whole && linked) read_weights(turn, block, first);
#pragma unroll
        for (int i = 0; i < 8 && linked; ++i) split[i].assign(weights[i]);
        if (Whole && turn + 1 < chain.turns() && (turn >= 0 || p.first.data)) read_weights(turn + 1, block, 0);
#pragma unroll
        for (int i = 0; i < 8 && linked && first + i < blocks; ++i) {
#pragma unroll
          for (int c = 0; c < kParts; ++c) {
            const SplitBlock earlier = shared[~turn & 1][first + i][c][lane];
            multiply(state[c], split[i], earlier);
          }
        }
      }
      float* result = chain.result(turn + 1);
#pragma unroll
      for (int c = 0; c < kParts; ++c) {
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          const int row = 16 * block + row_of(e), column = first_column + 16 * c + column_of(e);
          state[c][e] = row < rows ? state[c][e] + added[c][e] : 0.0f;
          if (result && row < rows && column < columns) result[row * p.columns + column] = state[c][e];
        }
        SplitBlock split;
        split.assign(state[c]);
        shared[turn & 1][block][c][lane] = split.transposed();
      }
    }
    sync_block();
  }
}

SENNIT_KERNEL(kCarryThreads, 1) carry_through_matrices(SENNIT_PARAMS(CarryParams) p) {
  p.whole ? carry<true>(p) : carry<false>(p);
}

// The same where M is a number. A thread takes an element.
SENNIT_KERNEL(kCarryThreads, 1) carry_through_numbers(SENNIT_PARAMS(CarryParams) p) {
  const Chain chain{p};
  const int index = blockIdx.y * kCarryThreads + threadIdx.x, row = index / p.columns, column = index % p.columns;
  if (row >= p.rows) return;
  const auto own = [&](const Matrices& x, int step) { return chain.of(x, step)[row * x.row + column * x.column]; };
  float state = p.first.data ? own(p.first, 0) : 0.0f;
  // The loads of several steps go first, so that none waits for a store.
  constexpr int kAtOnce = 8;
#pragma unroll 1
  for (int first = 0; first < p.steps; first += kAtOnce) {
    float factors[kAtOnce], added[kAtOnce];
    bool linked[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int turn = min(first + i, p.steps - 1), step = chain.step_at(turn);
      factors[i] = *chain.of(p.transitions, step), added[i] = own(p.added, step), linked[i] = chain.linked(turn);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i >= p.steps) break;
      if (p.entering) chain.result(first + i)[index] = state;
      state = linked[i] ? fmaf(factors[i], state, added[i]) : added[i];
    }
  }
  if (p.leaving) chain.result(p.steps)[index] = state;
}

}  // namespace sennit::carry
