// Parameters of the kernels for brief sequences, which start from no state and keep no tape.
#pragma once

#include "delta_rule/recurrence/params.cuh"

namespace sennit::delta_rule::brief {

constexpr int kBriefTokens = 32;
// Up to so many tokens, a sequence is padded to this length, and its loops are unrolled.
constexpr int kUnrolledTokens = 8;
// A block goes through the channels, and then the values, in slices of as many as it has threads.
constexpr int kBriefThreads = 128;

// Bytes of shared memory: so many, so many more for each token that there is room for, and for each pair of those.
constexpr int kBriefFixedBytes = 2048;
constexpr int kBriefTokenBytes = 3 * (kBriefThreads + 4) * 4;
constexpr int kBriefPairBytes = 16;

// A block's own matrices in global memory, as [tokens, K] and as [tokens, V], where a state is given or wanted.
constexpr int kBriefKeyTables = 5;
constexpr int kBriefValueTables = 4;

// The grid is [turns, H]. A block takes every sequence whose number is its own modulo `turns`, and whose length is from
// `fewest` to `most`. In brackets is what a backward has. Null stands for zeros, or for results nobody wants.
struct BriefParams {
  Recurrence inputs;
  DenseArray offsets;
  int32_t fewest;
  int32_t most;      // a multiple of 8
  uint16_t* result;  // o [dv]
  float* beta_active;
  const float* d_final_state;
  float* last_state;     // the final state [the initial state's gradient]
  int32_t values_first;  // whether states are [V, K]
  float* tables;
  TokenRows d_o;
  uint16_t* dq;
  uint16_t* dk;
  DenseArray dg;
  DenseArray d_beta;
  float* key_sums;       // [blocks, 2, most, K]: dq and dk over a group's heads so far
  float* gate_partials;  // [turns, HV, 2, K or kBriefTokens]: shares of ddt_bias and dA_log, to which a block adds
};

}  // namespace sennit::delta_rule::brief
