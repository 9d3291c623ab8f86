// Parameters of the kernels of a layer that work on rows of channels.
#pragma once

#include "faults/params.cuh"

namespace sennit::layer {

constexpr int kPieceChannels = 8;  // in 16 bytes of bf16 or fp16

constexpr int kTaps = 4;
constexpr int kConvThreads = 128;
constexpr int kConvForwardBlocks = 4;  // that share a multiprocessor
constexpr int kConvBackwardBlocks = 2;
constexpr int kConvSingleBlocks = 8;
constexpr int kConvTileTokens = 512;  // at most
constexpr int kConvDepth = 8;         // tokens in a thread's ring
constexpr int kConvMaskBytes = kConvTileTokens + 16;
constexpr int kConvWeightBytes = (kTaps + 1) * kConvThreads * 4;  // for each channel of a thread
constexpr int kConvRingBytes = kConvDepth * kConvThreads * 16;    // for each tensor

constexpr int kTeamThreads = 512;    // in a block of teams, at most
constexpr int kSpreadThreads = 128;  // in a block whose teams take one row each, unless a team has more
constexpr int kTeamPieces = 2;       // of a thread
constexpr int kTeamSumBytes = 2 * (kTeamThreads / 32) * 8;
constexpr int kTeamSlotBytes = kTeamPieces * kTeamThreads * 16;  // for one row of a 16-bit tensor
constexpr int kNormRingSlots = 6;                                // three rows of x and z, or two of x, z and dout
constexpr int kStreamDepth = 2;  // rows in the stream's ring, if there is room. More are slower.

constexpr int kRopeRun = 4;   // heads that a team rotates at once
constexpr int kRopeRing = 3;  // heads of x and of dout

constexpr int kGluThreads = 256;
constexpr int kGluPieces = 2;  // of a thread, or as many single elements
constexpr int kGluSilu = 0;
constexpr int kGluSigmoid = 1;
constexpr int kGluSquaredRelu = 2;
constexpr int kGluSquared = 3;  // for a backward whose x is the result of kGluSquaredRelu
constexpr int kGluSum = 4;      // for a forward that gives x + y

constexpr int kTotalLanes = 8;
constexpr int kTotalParts = 256;  // that one block adds up

// A tensor [batch, rows, channels], or null. Strides count elements.
struct ChannelRows {
  void* data;
  int64_t batch_stride;
  int64_t row_stride;
  int64_t channel_stride;
  int32_t dtype;
};

struct ConvFilter {
  ChannelRows weight;  // a row for each tap, oldest first
  ChannelRows bias;
  int32_t channels;
  int32_t width;
  int32_t silu;
};

struct ConvParams {
  ConvFilter filter;
  ChannelRows x;
  ChannelRows initial_states;
  DenseArray seq_idx;
  int64_t tiles;  // of all rows of the batch
  int32_t row_tiles;
  int32_t tile_tokens;  // at least kTaps - 1
  int32_t tokens;
  ChannelRows out;  // The backward reads its gradient here.
  ChannelRows d_final_states;
  ChannelRows dx;
  ChannelRows d_initial_states;
  float* parts[kTaps + 1];  // [the grid's y, channels] or null: for the taps from the newest back, then the bias
};

struct ConvUpdateParams {
  ConvFilter filter;
  ChannelRows x;
  ChannelRows state;
  ChannelRows out;
  DenseArray cache_seqlens;
  DenseArray slots;
  FaultSite faults;
  int64_t slot_count;
  int32_t rows;
  int32_t first_row;  // of the batch, for the blocks with z = 0
  int32_t tokens;
  int32_t length;  // of a state
  int32_t null_slot;
};

struct Walk {
  int64_t rows;
  int32_t walkers;  // teams for each group
  int32_t groups;
  int32_t group_size;
  int32_t team;  // threads: a power of two, or a multiple of 32
  float eps;
};

// In slots, of which fp32 takes two. A stage holds one row of each tensor, and starts with x.
struct StreamRing {
  int32_t residual;
  int32_t out;
  int32_t sum;
  int32_t stage;
  int32_t depth;  // stages
};

struct NormParams {
  ChannelRows x;
  ChannelRows z;
  ChannelRows residual;
  ChannelRows weight;
  ChannelRows bias;
  ChannelRows out;  // The backward reads its gradient here.
  ChannelRows sum;  // Likewise.
  ChannelRows dx;
  ChannelRows dz;
  ChannelRows dresidual;
  ChannelRows again;  // out, written by the backward
  float* parts[2];    // [walkers or blocks, channels] or null: for the weight and the bias
  Walk walk;
  StreamRing ring;
  int64_t inner;  // rows of each batch
  int32_t sum_dtype;
  bool by_blocks;  // and not walkers, for the parts of a gated norm
  bool gate_first;
  bool sigmoid;
  bool zero_centered;
};

struct GluParams {
  ChannelRows x;
  ChannelRows y;
  ChannelRows out;        // The backward reads its gradient here.
  ChannelRows activated;  // act(x), which the forward then rounds before the product
  ChannelRows dx;
  ChannelRows dy;
  ChannelRows again;  // out, written by the backward
  int64_t count;      // of pieces or single elements
  int64_t width;      // those in a row
  int64_t inner;      // rows of each batch
  int32_t kind;
};

// A tensor [batch, tokens, heads, channels], or null.
struct HeadRows {
  ChannelRows tokens;  // of the first head
  int64_t head_stride;
};

// The queries or the keys.
struct RopeSide {
  HeadRows x;
  HeadRows out;  // The backward reads its gradient here.
  HeadRows dx;
  ChannelRows weight;
  float* parts;  // [blocks or walkers, channels] or null
  Walk walk;
  int64_t heads;  // at least 1
};

struct RopeParams {
  RopeSide sides[2];
  ChannelRows cos;
  ChannelRows sin;
  int64_t tokens;
  int32_t half;  // of the channels that rotate
  bool zero_centered;
};

struct TotalPlane {
  const float* parts;  // [count, channels]
  void* total;         // [the grid's y, channels]
  int64_t stride;
  int32_t dtype;
};

struct TotalParams {
  TotalPlane planes[kTaps + 1];
  int32_t count;
  int32_t channels;
};

}  // namespace sennit::layer
