// Attention over a cache of latents that all heads share, and the products around it.
#pragma once

#include "decoder/batch/params.cuh"

namespace sennit::decoder::latent {

constexpr int kLatentThreads = 128;

constexpr int kProductTokens = 16;
constexpr int kProductRows = 32;
constexpr int kProductDepth = 128;

// A matrix for each head.
struct HeadMatrices {
  const void* data;
  int64_t head_stride;
  int64_t row_stride;
  int64_t column_stride;
  int32_t dtype;
};

// x weight^T, where both have `depth` columns. A depth of 0 adds nothing.
struct HeadTerm {
  HeadMatrices x;
  HeadMatrices weight;
  int32_t depth;
};

struct HeadProductParams {
  HeadTerm terms[2];
  void* out;  // dense [tokens, heads, rows]
  float scale;
  int32_t tokens;
  int32_t rows;
  int32_t dtype;
};

constexpr int kLatentHeads = 16;  // of one block
constexpr int kLatentKeys = 32;   // of one step
constexpr int kMostRank = 512;
constexpr int kScorePitch = kLatentKeys + 8;

// A query and a key each have two parts. The first has `rank` features, and a key's is also its value.
struct LatentParams {
  BatchRows rows;
  TokenRows queries[2];  // [1, tokens, heads, ..]
  TokenRows keys[2];     // pools of one head
  FaultSite faults;
  void* out;     // dense [tokens, heads, rank]
  float* parts;  // [tokens, heads, splits, rank], if there are several splits
  float* sizes;  // [tokens, heads, splits]: the log2 of each part's weight
  float scale;
  int32_t heads;
  int32_t rank;
  int32_t width;  // of both parts
  int32_t splits;
  int32_t dtype;
};

}  // namespace sennit::decoder::latent
