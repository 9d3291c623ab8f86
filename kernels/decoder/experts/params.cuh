// A block of experts for a few tokens. A pair is one of a token's chosen experts. All tensors are dense.
#pragma once

#include "tiles/params.cuh"

namespace sennit::decoder::experts {

constexpr int kChosenThreads = 128;
constexpr int kChosenTokens = 8;  // at most
constexpr int kRowGap = 64;       // bytes in shared memory, after a row that is rounded up to 128

// The router's logits, and that of the shared expert's gate.
struct ScoreParams {
  const void* x;          // [tokens, columns], in bf16 or fp16
  DenseArray weights[2];  // [experts, columns], and [1, columns] if the grid has a block for it
  DenseArray outs[2];     // [tokens, experts] and [tokens]
  int32_t experts;
  int32_t columns;  // a multiple of 8
  int32_t dtype;
};

// What becomes of a product. The first two are an expert's first, whose x has a row for each token.
constexpr int kSwiglu = 0;  // the weight has twice the rows: the gate's, and then those that it multiplies
constexpr int kSquaredRelu = 1;
constexpr int kKeep = 2;  // its second, whose x has a row for each pair

struct ChosenParams {
  const void* x;
  const void* weight;     // [experts, rows, columns]
  const int64_t* chosen;  // [tokens, top_k], from routing: within the experts, and distinct for each token
  void* out;              // [pairs, rows]
  int32_t tokens;
  int32_t top_k;
  int32_t rows;
  int32_t columns;  // a multiple of 8
  int32_t splits;   // the warps that share 8 rows: 1, 2 or 4
  int32_t activation;
  int32_t dtype;  // bf16 or fp16
};

constexpr int kMixThreads = 128;
constexpr int kMixColumns = 4;  // of one thread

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
