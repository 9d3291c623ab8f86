// Parameters of the kernels that carry a state through a row of linear maps.
#pragma once

#include "primitives/base.cuh"

namespace sennit::carry {

constexpr int kCarryThreads = 256;
constexpr int kCarryMostRows = 256;
constexpr int kCarryColumns = 32;  // that a block takes
constexpr int kCarrySharedBytes = 64 * 1024;

// [batch, steps, heads, rows, columns], by strides in elements.
struct Matrices {
  const float* data;
  int64_t batch;
  int64_t step;
  int64_t head;
  int32_t row;
  int32_t column;
};

struct CarryParams {
  Matrices transitions;
  Matrices added;
  Matrices first;        // without steps; null for zeros
  const int32_t* links;  // [steps, heads], or null
  float* entering;       // dense like `added`, or null
  float* leaving;        // dense like `first`, or null
  int32_t steps;
  int32_t heads;
  int32_t rows;
  int32_t columns;
  int32_t reverse;
  int32_t whole;  // whether the transitions are dense squares of 128, and all rows are whole slabs of aligned vectors
};

}  // namespace sennit::carry
