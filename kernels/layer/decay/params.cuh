// Parameters of the kernels that turn a gate's input into a log decay.
#pragma once

#include "layer/params.cuh"

namespace sennit::layer {

constexpr int kDecayThreads = 128;
constexpr int kDecayBlocks = 4;  // that share a multiprocessor

struct DecayParams {
  ChannelRows g;
  ChannelRows out;  // fp32; the backward reads its gradient here
  ChannelRows a_log;
  ChannelRows dt_bias;
  ChannelRows dg;
  float* parts[2];  // [walkers, channels] of the gradients of a_log and dt_bias, or null
  int32_t rows;
  int32_t inner;
  int32_t channels;
  float lower_bound;  // 0 for none
};

}  // namespace sennit::layer
