// S <- M S + H, step after step. Columns of a state are independent, so a block takes a few of them, and a warp keeps
// 16 or 32 rows of those. Products are on the tensor cores, with 16 bits of each factor.
#include "carry/params.cuh"
#include "primitives/barrier.cuh"
#include "tiles/runs.cuh"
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

// A matrix, of which a warp moves the block at (row, column). What lies outside it is 0. If it is `Whole`, each block
// has its rows and columns in the order of column_slot(), so that a lane's part of a row is one vector.
template <bool Whole, class T>
struct Matrix {
  T* data;
  int row_stride, column_stride, rows, columns;

  // Calls visit(the element in memory, its index in a block).
  template <class Visit>
  SENNIT_DEVICE void for_elements(int row, int column, Visit visit) const {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const int i = row + row_of(e), j = column + column_of(e);
      if (i < rows && j < columns) visit(data[i * row_stride + j * column_stride], e);
    }
  }

  SENNIT_DEVICE T* run(int row, int column, int which) const {
    return data + (row + row_slot(0, which)) * row_stride + column + column_slot(column_of(0));
  }

  SENNIT_DEVICE void read(Block& x, int row, int column) const {
    if constexpr (Whole) {
      float runs[2][4];
      read_floats(runs[0], run(row, column, 0)), read_floats(runs[1], run(row, column, 1));
#pragma unroll
      for (int e = 0; e < 8; ++e) x[e] = runs[own_row(e)][own_column(e)];
    } else {
      fill(x, 0.0f);
      for_elements(row, column, [&](float element, int e) { x[e] = element; });
    }
  }

  SENNIT_DEVICE void write(const Block& x, int row, int column) const {
    if constexpr (Whole) {
      write_floats(run(row, column, 0), {x[0], x[1], x[4], x[5]});
      write_floats(run(row, column, 1), {x[2], x[3], x[6], x[7]});
    } else {
      for_elements(row, column, [&](float& element, int e) { element = x[e]; });
    }
  }
};

// `Whole` is for 128 rows and whole slabs, with M's columns or rows dense. A warp then loads its M a turn ahead.
template <bool Whole>
SENNIT_DEVICE void carry(const CarryParams& p) {
  CarryShared& shared = shared_memory<CarryShared>();
  const Chain chain{p};
  const int warp = warp_index(), lane = lane_index(), first_column = blockIdx.y * kCarryColumns;
  const int rows = Whole ? 128 : p.rows, blocks = (rows + 15) / 16;
  const bool turned = Whole && p.transitions.column != 1;
  using Input = Matrix<Whole, const float>;
  Block weights[8];
  const auto read_weights = [&](int turn, int block, int first) {
    const Input M{chain.of(p.transitions, chain.step_at(turn)), Whole ? 128 : p.transitions.row, p.transitions.column,
                  rows, rows};
#pragma unroll
    for (int i = 0; i < 8; ++i) M.read(weights[i], 16 * (turned ? i : block), 16 * (turned ? block : first + i));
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
        const Input from{chain.of(source, turn >= 0 ? chain.step_at(turn) : 0), source.row, source.column, rows,
                         p.columns};
        from.read(added[c], 16 * block, first_column + 16 * c);
      }
#pragma unroll 1
      for (int first = 0; first < blocks; first += 8) {
        SplitBlock split[8];
        if (!Whole && linked) read_weights(turn, block, first);
#pragma unroll
        for (int i = 0; i < 8 && linked; ++i) {
          split[i].assign(weights[i]);
          if (turned) split[i] = split[i].transposed();
        }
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
      const Matrix<Whole, float> result{chain.result(turn + 1), p.columns, 1, rows, p.columns};
#pragma unroll
      for (int c = 0; c < kParts; ++c) {
#pragma unroll
        for (int e = 0; e < 8; ++e) state[c][e] = 16 * block + row_of(e) < rows ? state[c][e] + added[c][e] : 0.0f;
        if (result.data) result.write(state[c], 16 * block, first_column + 16 * c);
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
