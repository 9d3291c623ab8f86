// Products and norms with the bits of the training forward.
#pragma once

#include "decoder/product/params.cuh"

namespace sennit::decoder {

constexpr int kChainWarps = 8;  // at most, beside the one that copies
constexpr int kChainColumns = 2 * kStepColumns;
constexpr int kChainHeaderBytes = 1024;

// The adapters' A x has one part.
struct ChainProductParams {
  TensorMap x;
  TensorMap weights[kMostSiblings];
  Product product;
  int32_t pitches[kMostSiblings];  // of the results
  int32_t rows;                    // of a block: 8, or 16 for each of `row_warps`
  int32_t row_warps;               // times those along the tokens are the warps that multiply
  int32_t tokens;                  // of a block
  int32_t token_tiles;             // the blocks with the same rows
  int32_t groups;                  // of kChainColumns, in a stage
  int32_t stages;
  int32_t stage_bytes;
  int32_t ahead;    // the stages that are in flight before the wait
  int32_t team;     // the public norm's, for this width
  int32_t x_bytes;  // if all of x lies before the stages, and else 0
};

// Like SettleParams with at most one part. The block is the public norm's team.
struct RenormParams {
  SettleParams settle;
  int32_t team;
};

}  // namespace sennit::decoder
