// 64 x 64 operands in shared memory, and the fp32 sums of their products in registers. Kernels are written once over
// the operand's type: a 16-bit one goes to the tensor cores, and float to the ordinary multipliers, which are exact.
#pragma once

#include "primitives/async_copy.cuh"
#include "primitives/barrier.cuh"
#include "ssd/squares/matrix.cuh"

namespace sennit::ssd {

enum class Bf16 : uint16_t {};
enum class Fp16 : uint16_t {};

template <class T>
constexpr int kDtypeOf = kFloat32;
template <>
inline constexpr int kDtypeOf<Bf16> = kBFloat16;
template <>
inline constexpr int kDtypeOf<Fp16> = kFloat16;

// The dtype of the tensors that a kernel over T reads. It is a constant, except that float serves any.
template <class T>
SENNIT_DEVICE int input_dtype(int given) {
  return sizeof(T) == 2 ? kDtypeOf<T> : given;
}

// N neighbours in shared memory.
template <class T, int N>
SENNIT_DEVICE void read_values(float (&values)[N], const T* from) {
  if constexpr (sizeof(T) == 4) {
    read_floats(values, from);
  } else {
    Run<N> raw;
    raw.fetch(from, 0, kDtypeOf<T>);
    raw.unpack(values, kDtypeOf<T>);
  }
}
template <class T, int N>
SENNIT_DEVICE void write_values(T* to, const float (&values)[N]) {
  store_run(to, 0, kDtypeOf<T>, values);
}

// Rows are 16 bytes longer than their data, so that eight of them meet all banks.
template <class T>
constexpr int kPitch = kSide + 16 / sizeof(T);

template <class T>
struct alignas(16) Square {
  T at[kSide][kPitch<T>];

  // The warp's own 16 rows, and its own 16 columns.
  SENNIT_DEVICE const T* own_rows() const { return at[16 * square_warp()]; }
  SENNIT_DEVICE const T* own_columns() const { return at[0] + 16 * square_warp(); }
};
static_assert(sizeof(Square<Bf16>) == kNarrowSquareBytes && sizeof(Square<float>) == kWideSquareBytes);

// Four warps start to fill a square. It is whole after finish_loads().
template <class T>
SENNIT_DEVICE void load(Square<T>& square, const Matrix& matrix) {
  if (matrix.dtype != kDtypeOf<T> || !matrix.is_aligned()) {
    return read_runs(matrix, [&](int row, const float (&run)[4]) { write_values(&square.at[row][run_column()], run); });
  }
  constexpr int kPiece = 16 / sizeof(T), kLanes = kSide / kPiece, kRows = kSquareThreads / kLanes;
  const int first = threadIdx.x % kSquareThreads / kLanes, column = threadIdx.x % kLanes * kPiece;
  const T* source = reinterpret_cast<const T*>(matrix.data) + first * matrix.pitch + column;
  const uint32_t target = shared_address(&square.at[first][column]);
#pragma unroll
  for (int row = 0; row < kSide; row += kRows, source += kRows * matrix.pitch) {
    copy_async(target + row * sizeof(square.at[0]), source, matrix.has(first + row, column));
  }
}

SENNIT_DEVICE void finish_loads() {
  copy_commit();
  copy_wait<0>();
  sync_block();
}

// A warp's 16 x 64 sums, in mma's order. A lane has a pair of neighbours in each of 2 rows and 8 groups of columns.
struct Sums {
  float at[8][2][2] = {};

  // Within the square.
  static SENNIT_DEVICE int row(int half) { return 16 * square_warp() + square_lane() / 4 + 8 * half; }
  static SENNIT_DEVICE int column(int group) { return 8 * group + square_lane() % 4 * 2; }

  // Calls visit(pair, group, half) for each pair.
  template <class Visit>
  SENNIT_DEVICE void for_pairs(Visit visit) {
#pragma unroll
    for (int i = 0; i < 16; ++i) visit(at[i / 2][i % 2], i / 2, i % 2);
  }

  SENNIT_DEVICE void scale_rows(float upper, float lower) {
    for_pairs(
        [&](float (&pair)[2], int, int half) { pair[0] *= half ? lower : upper, pair[1] *= half ? lower : upper; });
  }
};

// A lane's part of a matrix in the order of Sums, but in the operands' type, which may save half of the registers.
template <class T>
struct Kept {
  Vector<uint32_t, sizeof(T) / 2> pairs[8][2];

  SENNIT_DEVICE explicit Kept(Sums& sums) {
    sums.for_pairs([&](float (&pair)[2], int group, int half) {
      if constexpr (sizeof(T) == 4) pairs[group][half] = {float_bits(pair[0]), float_bits(pair[1])};
      if constexpr (sizeof(T) == 2) pairs[group][half] = {pack_bf16(pair[0], pair[1])};
    });
  }
  SENNIT_DEVICE explicit Kept(const Square<T>& square) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      auto& pair = pairs[i / 2][i % 2];
      pair = *reinterpret_cast<decltype(&pair)>(const_cast<T*>(&square.at[Sums::row(i % 2)][Sums::column(i / 2)]));
    }
  }

  SENNIT_DEVICE void read(float (&pair)[2], int group, int half) const {
    static_assert(kDtypeOf<T> != kFloat16);
    const uint32_t* words = pairs[group][half].at;
    if constexpr (sizeof(T) == 4) pair[0] = bits_float(words[0]), pair[1] = bits_float(words[1]);
    if constexpr (sizeof(T) == 2) pair[0] = low_bf16(afresh(words[0])), pair[1] = high_bf16(afresh(words[0]));
  }

  // The sum along one of the lane's rows of the products with `sums`. All four lanes of the row get it.
  SENNIT_DEVICE float row_product(const Sums& sums, int half) const {
    float sum = 0.0f, pair[2];
#pragma unroll
    for (int group = 0; group < 8; ++group) {
      read(pair, group, half);
      sum += dot(pair, sums.at[group][half]);
    }
    return sum_lanes<1, 4>(sum);
  }
};

// A warp's own room, through which its sums become runs or an operand. Every use starts by waiting for the last.
struct alignas(16) Staging {
  float at[16][kSide + 8];

  // Calls use(row, values) for each of the lane's runs of the sums.
  template <class Use>
  SENNIT_DEVICE void for_runs(Sums& sums, Use use) {
    sync_warp();
    sums.for_pairs([&](float (&pair)[2], int group, int half) { write_floats(own(group, half), pair); });
    sync_warp();
#pragma unroll 2
    for (int run = 0; run < kLaneRuns; ++run) {
      float values[4];
      read_floats(values, &at[run_row(run) % 16][run_column()]);
      use(run_row(run), values);
    }
  }

  SENNIT_DEVICE void store(const Matrix& matrix, Sums& sums) {
    if (!matrix.is_aligned()) {
      return for_runs(sums, [&](int row, const float (&run)[4]) { matrix.write(row, run_column(), run); });
    }
    for_runs(sums, [&](int row, const float (&run)[4]) {
      if (matrix.has(row, run_column())) store_run(matrix.data, row * matrix.pitch + run_column(), matrix.dtype, run);
    });
  }

  // The warp's rows of a matrix become its sums: after start_load(), a wait for the copies, and read().
  SENNIT_DEVICE void start_load(const Matrix& matrix) {
    sync_warp();
    if (matrix.dtype != kFloat32 || !matrix.is_aligned()) {
      return read_runs(matrix, [&](int row, const float (&run)[4]) { write_floats(&at[row % 16][run_column()], run); });
    }
    const float* source = reinterpret_cast<const float*>(matrix.data) + run_row(0) * matrix.pitch + run_column();
    const uint32_t target = shared_address(&at[run_row(0) % 16][run_column()]);
#pragma unroll
    for (int run = 0; run < kLaneRuns; ++run, source += 2 * matrix.pitch) {
      copy_async(target + 2 * run * sizeof(at[0]), source, matrix.has(run_row(run), run_column()));
    }
  }

  SENNIT_DEVICE void read(Sums& sums) {
    sync_warp();
    sums.for_pairs([&](float (&pair)[2], int group, int half) { read_floats(pair, own(group, half)); });
  }

  // A left operand whose blocks of 16 columns from `begin` to before `end` come from make(pair, group, half).
  template <class T, class Make>
  SENNIT_DEVICE const T* operand(int begin, int end, Make make) {
    T* rows = reinterpret_cast<T*>(at);
    sync_warp();
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      if (block < begin || block >= end) continue;
#pragma unroll
      for (int i = 4 * block; i < 4 * block + 4; ++i) {
        float pair[2];
        make(pair, i / 2, i % 2);
        write_values(rows + Sums::row(i % 2) % 16 * kPitch<T> + Sums::column(i / 2), pair);
      }
    }
    sync_warp();
    return rows;
  }

 private:
  SENNIT_DEVICE float* own(int group, int half) { return &at[Sums::row(half) % 16][Sums::column(group)]; }
};
static_assert(sizeof(Staging[4]) == kStagingBytes);

}  // namespace sennit::ssd
