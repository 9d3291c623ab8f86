#pragma once

#include "experts/params.cuh"

namespace sennit::experts::portable {

constexpr int kProductThreads = 256;
constexpr int kProductColumns = 128;
// For 16-bit factors: three stages of four panels.
constexpr int kTensorBytes = 3 * 4 * 8192;
// For any: 16 values of the summed index, for both factors.
constexpr int kScalarDepth = 16;
constexpr int kScalarBytes = 2 * kScalarDepth * (kTileRows + 4) * 4;

struct PortableProductParams {
  GroupedProduct product;
};

// Rows of stride 1.
struct PitchedArray {
  DenseArray array;
  int32_t pitch;
};

struct LinearTerm {
  PitchedArray a;  // [rows, depth]
  PitchedArray b;  // [columns, depth]
  int32_t depth;
};

struct LinearParams {
  LinearTerm terms[2];
  PitchedArray out;  // not fp64
  const float* bias;
  int32_t rows;
  int32_t columns;
};

constexpr int kUnitThreads = 128;

struct ExpertUnitParams {
  Schedule schedule;
  ExpertUnit unit;
  int32_t dtype;
};

}  // namespace sennit::experts::portable
