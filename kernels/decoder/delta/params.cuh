// One token of a gated delta mixer for each row.
#pragma once

#include "decoder/open/params.cuh"

namespace sennit::decoder {

constexpr int kDeltaThreads = 512;
constexpr int kDeltaRows = 8;         // of the state, in one thread
constexpr int kDeltaChannels = 1024;  // at most, for a key head and its value heads
constexpr int kDeltaSharedBytes = (2 * 4 * kDeltaThreads + 4 * kDeltaChannels + 256 + 256 + 32) * 4;

// Columns of a projection that belong to a key head.
struct KeyHeadColumns {
  const void* data;
  int32_t token_pitch;
  int32_t head_pitch;
};

struct DeltaStepParams {
  const int32_t* slots;
  KeyHeadColumns inputs[3];  // q, k and v before the convolution
  KeyHeadColumns z;
  KeyHeadColumns a;
  KeyHeadColumns b;
  Filters filters;
  DenseArray a_log;
  DenseArray dt_bias;
  NormWeight norm;
  float* states;
  int64_t slot_pitch;
  void* out;
  int32_t key_heads;
  int32_t group;  // the value heads of a key head
  int32_t key_size;
  int32_t value_size;
  int32_t dtype;
  bool prefetches;  // the states of the later value heads
};

constexpr int kReplayThreads = 256;
constexpr int kReplaySharedBytes = 68 * 1024;

struct ReplayParams {
  DeltaStepParams step;
  OpenRows open[kMostOpen];  // the pools of the convolved q, k and v, of a and of b
  const int32_t* lengths;
  const int32_t* starts;
  float scale;
  int32_t ahead;  // A block asks the state of the block so many later into L2.
};

}  // namespace sennit::decoder
