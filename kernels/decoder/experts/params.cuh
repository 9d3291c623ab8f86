// A block of experts for a few tokens. A pair is one of a token's chosen experts. All tensors are dense.
#pragma once

#include "tiles/params.cuh"

namespace sennit::decoder::experts {

constexpr int kChosenThreads = 256;
constexpr int kChosenSharedBytes = kChosenThreads * 16;

// What becomes of a product.
constexpr int kKeep = 0;
constexpr int kSwiglu = 1;  // the weight has twice the rows: the gate's, and then those that it multiplies
constexpr int kSquaredRelu = 2;

struct ChosenParams {
  const void* x;          // [pairs / pairs_per_row, columns]
  const void* weight;     // [experts, rows, columns]
  const int64_t* chosen;  // [pairs]
  void* out;              // [pairs, rows]
  int32_t pairs;
  int32_t pairs_per_row;
  int32_t experts;
  int32_t rows;
  int32_t columns;  // a multiple of 8
  int32_t splits;   // the warps that share a tile's columns: 1, 2, 4 or 8
  int32_t activation;
  int32_t dtype;  // bf16 or fp16
};

constexpr int kMixThreads = 128;

// out = residual + sum of weights parts + sigmoid(shared_gate) shared. All but the parts may be null.
struct MixParams {
  const void* parts;   // [tokens, count, width]
  DenseArray weights;  // [tokens, count]
  const void* shared;
  const void* shared_gate;  // [tokens]
  const void* residual;
  void* out;
  int32_t count;
  int32_t width;
  int32_t dtype;
};

}  // namespace sennit::decoder::experts
