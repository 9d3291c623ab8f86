// What a decoder's kernels share. In all of them a plain pointer has the call's `dtype`, and pitches count elements.
#pragma once

#include "faults/params.cuh"

namespace sennit::decoder {

constexpr int kRun = 8;  // elements that a thread moves at once

constexpr int kRowThreads = 256;

struct EmbedParams {
  const void* table;
  const int32_t* ids;
  void* out;
  FaultSite faults;
  int32_t vocabulary;
  int32_t columns;
  int32_t dtype;
};

// rms(x) (offset + weight), if there is a weight.
struct NormWeight {
  DenseArray weight;
  float offset;
  float eps;
};

constexpr int kGreedyThreads = 1024;

struct GreedyParams {
  const void* logits;
  int32_t* token;
  int32_t* position;  // or null
  int32_t count;
  int32_t dtype;
  bool aligned;
  bool only_finite;  // a largest logit that is NaN or infinite gives token -1
};

}  // namespace sennit::decoder
