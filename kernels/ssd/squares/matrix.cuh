// The part of a tensor in global memory that one square covers. What lies outside reads as 0 and is not written, so
// ragged sizes and the ends of sequences need no other care.
#pragma once

#include "ssd/squares/params.cuh"
#include "tiles/runs.cuh"

namespace sennit::ssd {

SENNIT_DEVICE int element_size(int dtype) { return dtype == kFloat32 ? 4 : 2; }

// Rows of stride 1, in bf16, fp16 or fp32. `rows` and `columns` may be below 0 or above a square's side.
struct Matrix {
  uint8_t* data;
  int64_t pitch;  // in elements
  int rows, columns, dtype;

  // `first` counts elements from `base`. A null `base` gives a matrix of zeros.
  SENNIT_DEVICE Matrix(const void* base, int64_t first, int64_t row_pitch, int row_count, int column_count, int type)
      : data(static_cast<uint8_t*>(const_cast<void*>(base)) + first * element_size(type)),
        pitch(row_pitch),
        rows(base ? row_count : 0),
        columns(column_count),
        dtype(type == kFloat32 || type == kFloat16 ? type : kBFloat16) {}

  SENNIT_DEVICE bool has(int row, int column) const { return row < rows && column < columns; }

  // Whether its rows are whole pieces of 16 bytes.
  SENNIT_DEVICE bool is_aligned() const {
    return (reinterpret_cast<uint64_t>(data) | (pitch | columns) * element_size(dtype)) % 16 == 0;
  }

  // `column` is a multiple of 4.
  SENNIT_DEVICE void write(int row, int column, const float (&run)[4]) const {
    if (!has(row, column)) return;
    if (is_aligned()) return store_run(data, row * pitch + column, dtype, run);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (column + i < columns) store_float(data, row * pitch + column + i, dtype, run[i]);
    }
  }
};

// The tokens from `token` on of one head, from column `column` on.
SENNIT_DEVICE Matrix token_matrix(const TokenRows& rows, int batch, int token, int head, int column, int tokens,
                                  int size, int dtype) {
  const int64_t first = batch * rows.batch_stride + token * rows.token_stride + head * rows.head_stride + column;
  return {rows.data, first, rows.token_stride, tokens, size - column, dtype};
}

// State number `index` of a dense stack of [P, N], from (row, column) on.
SENNIT_DEVICE Matrix state_matrix(const void* states, int64_t index, int row, int column, int head_size, int state_size,
                                  int dtype) {
  return {states, (index * head_size + row) * state_size + column, state_size, head_size - row, state_size - column,
          dtype};
}

// A thread's place among the four warps of a square.
SENNIT_DEVICE int square_warp() { return threadIdx.x / 32 % 4; }
SENNIT_DEVICE int square_lane() { return threadIdx.x % 32; }

// A warp moves its 16 rows in runs of 4 columns, so that 16 lanes cover a row. Each lane has 8 runs, one below the
// other.
constexpr int kLaneRuns = 8;
SENNIT_DEVICE int run_row(int run) { return 16 * square_warp() + 2 * run + square_lane() / 16; }
SENNIT_DEVICE int run_column() { return square_lane() % 16 * 4; }

// Calls use(row, values) for each of the lane's runs.
template <class Use>
SENNIT_DEVICE void read_runs(const Matrix& matrix, Use use) {
  const int column = run_column();
  float values[4];
  if (matrix.is_aligned()) {
    Run<4> raw[kLaneRuns];
#pragma unroll
    for (int run = 0; run < kLaneRuns; ++run) {
      const int row = run_row(run);
      if (matrix.has(row, column)) raw[run].fetch(matrix.data, row * matrix.pitch + column, matrix.dtype);
    }
#pragma unroll
    for (int run = 0; run < kLaneRuns; ++run) {
      raw[run].unpack(values, matrix.dtype);
      use(run_row(run), values);
    }
    return;
  }
#pragma unroll 1
  for (int run = 0; run < kLaneRuns; ++run) {
    const int row = run_row(run);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int64_t index = row * matrix.pitch + column + i;
      values[i] = matrix.has(row, column + i) ? load_float(matrix.data, index, matrix.dtype) : 0.0f;
    }
    use(row, values);
  }
}

}  // namespace sennit::ssd
