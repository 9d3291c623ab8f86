// Products of a few tokens with weights that are read once.
#pragma once

#include "decoder/params.cuh"

namespace sennit::decoder {

constexpr int kMostSiblings = 8;
constexpr int kStepColumns = 64;  // that a product takes at a time

// One of the weights that multiply the same x.
struct Sibling {
  const void* weight;   // [rows, columns]
  void* out;            // [tokens, rows]
  DenseArray bias;      // or null
  DenseArray expander;  // an adapter's B, [rows, rank], or null
  int32_t rows;
  int32_t rank;        // a multiple of 4
  int32_t first_rank;  // in a row of `shrunk`
  float scale;
};

// What becomes of a sum.
constexpr int kFinishPlain = 0;
constexpr int kFinishAdded = 1;    // it is added to `out`
constexpr int kFinishGated = 2;    // the first sibling's `out` is silu(first) second
constexpr int kFinishSquared = 3;  // relu(sum)^2
constexpr int kFinishParts = 4;    // `out` is fp32 [splits, tokens, rows], for decoder_settle to add up

// x, or its product with a norm's factors. The norm's scale is left for the sums.
struct ProductInput {
  const void* x;
  int64_t pitch;
  NormWeight norm;
  int32_t tokens;
  int32_t columns;
  int32_t dtype;
};

struct Product {
  ProductInput input;
  Sibling siblings[kMostSiblings];
  const float* shrunk;  // the adapters' A x, in parts: [parts, tokens, ranks]
  int32_t parts;
  int32_t ranks;
  int32_t finish;
  int32_t split_steps;  // of kStepColumns, for one block
};

constexpr int kFewTokens = 16;
constexpr int kNormedTokens = 8;  // that the product can norm itself
constexpr int kFewThreads = 256;
constexpr int kUnitRows = 8;
constexpr int kMostDepth = 6;                       // unless the slots hold every step
constexpr int kTokenBytes = 2 * kStepColumns + 16;  // of one step, with the pad that spreads tokens over the banks
constexpr int kStepFactorBytes = 4 * kStepColumns;

// A warp's shared memory has its slots, and then a norm's factors for each of its steps.
struct FewParams {
  Product product;
  int32_t depth;       // its slots
  int32_t slot_bytes;  // a multiple of 128
  int32_t factors_at;
  int32_t warp_bytes;
  bool is_one_wave;  // whether all blocks start ahead of their input
};

constexpr int kGroupTokens = 64;
constexpr int kMostGroups = 2;
constexpr int kBoxRows = 32;
constexpr int kMostStages = 16;
constexpr int kManyHeaderBytes = 1024;

struct ManyParams {
  TensorMap x;
  TensorMap weights[kMostSiblings];
  Product product;
  int32_t stages;
};

constexpr int kShrinkThreads = 256;
constexpr int kShrinkColumns = 1024;  // of one part

struct Shrinker {
  DenseArray weight;  // [rank, columns]
  int32_t rank;
};

struct ShrinkParams {
  ProductInput input;
  Shrinker adapters[kMostSiblings];
  float* shrunk;
  int32_t ranks;
};

constexpr int kSettleThreads = 1024;  // at most
constexpr int kMostQuads = 2;         // of a thread
constexpr int kMostSplits = 8;

// x += the sum of `parts`, and then `out` = norm(x) if there is a norm.
struct SettleParams {
  void* x;
  int64_t pitch;
  const float* parts;  // [splits, tokens, columns]
  NormWeight norm;
  void* out;
  int32_t splits;
  int32_t columns;
  int32_t dtype;
};

// out += bias + scale term. Either may be null.
struct AdjustParams {
  void* out;
  DenseArray bias;
  const void* term;
  float scale;
  int32_t columns;
  int32_t dtype;
};

// out = scale matrix, in rows of `width` and with zeros around it.
struct PadParams {
  DenseArray matrix;
  void* out;
  int32_t rows;
  int32_t columns;
  int32_t width;
  float scale;
  int32_t dtype;
};

}  // namespace sennit::decoder
