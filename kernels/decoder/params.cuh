// The kernels between the mixers of a decoder. All tensors are dense, and a plain pointer has the call's `dtype`.
#pragma once

#include "tiles/params.cuh"

namespace sennit::decoder {

constexpr int kRun = 8;  // elements that a thread moves at once

constexpr int kRowThreads = 256;

struct EmbedParams {
  const void* table;
  const int32_t* ids;
  void* out;
  int32_t vocabulary;
  int32_t columns;
  int32_t dtype;
};

// out = rms(x) (1 + weight), if there is a weight.
struct OffsetNorm {
  DenseArray weight;
  void* out;
  float eps;
};

constexpr int kHeadThreads = 256;  // the largest head size
constexpr int kBankSize = 32;

struct FrequencyBank {
  float at[kBankSize];
};

struct RotaryParams {
  const void* q_full;
  void* q_split;
  void* gate_split;
  const void* k;
  OffsetNorm q_norm;
  OffsetNorm k_norm;
  const int32_t* past;  // or null
  int32_t known_past;
  int32_t heads;
  int32_t key_heads;
  int32_t head_size;
  int32_t pairs;
  int32_t dtype;
  float magnitude;  // of every sine and cosine
  FrequencyBank frequencies[4];
};

constexpr int kMatvecThreads = 128;
constexpr int kMostSlabRows = 16;
constexpr int kMostProjections = 4;
constexpr int kMostTaps = 4;
constexpr int kMatvecHeaderBytes = 384;

struct Projection {
  const void* weight;
  void* out;
  int32_t rows;
};

// The causal convolution, with SiLU, of the first projection's result.
struct Convolution {
  DenseArray filter;  // [rows, taps]
  void* history;      // [taps - 1, rows]
  int32_t taps;
};

// What follows the projections, and goes to `result`.
constexpr int kFinishNothing = 0;
constexpr int kFinishResidual = 1;  // the first one plus `residual`
constexpr int kFinishGated = 2;     // the first one becomes its SiLU, which is multiplied by the second
constexpr int kFinishConvolution = 3;

struct MatvecParams {
  const void* x;
  OffsetNorm norm;
  Projection projections[kMostProjections];
  Convolution convolution;
  const void* residual;
  void* result;
  int32_t finish;
  int32_t columns;
  int32_t slab_rows;  // 2, 4, 8 or 16
  int32_t dtype;
};

constexpr int kDeltaThreads = 512;
constexpr int kDeltaRows = 8;  // of the state, in one thread
constexpr int kDeltaSharedBytes = (2 * 4 * kDeltaThreads + 3 * kHeadThreads + 32) * 4;

struct DeltaStepParams {
  const void* qkv;
  const void* z;
  const void* a;
  const void* b;
  DenseArray a_log;
  DenseArray dt_bias;
  DenseArray norm;
  float* state;
  void* y;
  void* gated;
  int32_t key_heads;
  int32_t value_heads;
  int32_t key_size;
  int32_t value_size;
  int32_t dtype;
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
