// The open chunk: a scan's inputs since the last multiple of kOpenTokens in their sequence.
#pragma once

#include "decoder/batch/params.cuh"

namespace sennit::decoder {

constexpr int kOpenTokens = 64;
constexpr int kMostOpen = 3;  // inputs of a scan

// A sequence's window is its open chunk and then its new tokens. These are parts of it.
constexpr int kPartWhole = 0;
constexpr int kPartClosed = 1;  // the full chunks
constexpr int kPartOpen = 2;    // the rest

constexpr int kMoveGather = 0;  // the part goes to `packed`
constexpr int kMovePick = 1;    // its new tokens go from there to `fresh`
constexpr int kMoveKeep = 2;    // its new tokens go from `fresh` to the pool

// Three places for the same rows. All sizes count 16 bits.
struct OpenRows {
  uint16_t* pool;  // [slots, kOpenTokens, width]
  uint16_t* fresh;
  uint16_t* packed;
  int64_t slot_pitch;
  int64_t pitch;  // of `fresh`
  int32_t width;
  bool in_pieces;  // whether every row is whole pieces of 16 bytes
};

struct OpenParams {
  BatchRows rows;
  OpenRows tensors[kMostOpen];
  int32_t* offsets;  // of the sequences' parts in `packed`
  int32_t part;
  int32_t movement;
};

}  // namespace sennit::decoder
