// Parameters of the convolution of an engine's sequences.
#pragma once

#include "layer/params.cuh"
#include "slots/params.cuh"

namespace sennit::layer {

constexpr int kSpreadChannels = 4;  // of a thread that moves single elements
constexpr int kStepWarpChannels = 32 * kPieceChannels;
constexpr int kMostStagedColumns = 16;

struct ConvSlotParams {
  ConvFilter filter;
  ChannelRows x;
  ChannelRows state;
  ChannelRows out;  // it may be x
  slots::SlotRequest request;
  int32_t first_sequence;  // that of the blocks with z = 0
  int32_t length;          // of a state
  int32_t mends;           // whether out already has all but the first W - 1 tokens of each sequence
  int32_t slides;          // whether the call is a plain update, whose history is the last columns of its state
};

}  // namespace sennit::layer
