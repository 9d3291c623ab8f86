// What the host tells the gated delta rule's tuned kernels. docs/kernel-design.md explains how they fit together.
#pragma once

#include "delta_rule/hopper/params.cuh"

namespace sennit::delta_rule::hopper::gdn {

constexpr int kFactorBytes = 2 * 1024 + 528;  // of ChunkFactors
constexpr int kHistoryBytes = 48 * 1024;      // of a ChunkHistory
constexpr int kStateImageBytes = 32 * 1024;

constexpr int kScanThreads = 512;
constexpr int kGradientThreads = 256;

struct ChunkPlace {
  int batch;
  int begin;   // the first token
  int tokens;  // 0 marks an unused entry, and only unused ones follow it
};

// The chunks of all sequences, in order.
struct ChunkList {
  ChunkPlace* places;  // null for a dense batch
  int count;
};

struct GdnListParams {
  const Segment* segments;
  ChunkList chunks;
  int sequences;
};

// Backwards, x is do, out is dv, and each state is its gradient.
struct GdnScanParams {
  Recurrence inputs;
  int values_first;  // whether the caller's states are [V, K]
  TensorMap q;
  TensorMap k;
  TensorMap x;
  DenseRows out;
  const Segment* segments;
  int first_pass;  // whether this is the pass before the chain, which only sequences that were cut take
  const float* first_state;
  float* last_state;
  float* boundaries;   // [cuts, heads, K, V]: the state with which the scan leaves each piece
  float* transitions;  // [cuts, heads, K, K]
  void* saved;         // [chunks, heads] of ChunkHistory, or backwards of StateImage; or null
  void* factors;       // [chunks, heads] of ChunkFactors, backwards
  float* beta_active;
  uint16_t* intermediate_states;
  int intermediate_chunks;
};

struct GdnGradientParams {
  Recurrence inputs;
  TensorMap q;
  TensorMap k;
  TensorMap d_o;
  TensorMap dv;
  DenseRows dq;
  DenseRows dk;
  ChunkList chunks;
  const void* factors;
  const void* history;
  const void* d_states;
  DenseArray dg;
  DenseArray d_beta;
  float* gate_sums;  // [chunks, heads, 2]: each chunk's share of ddt_bias and of dA_log
};

struct GdnGateSumParams {
  ChunkList chunks;
  const float* gate_sums;
  DenseArray d_dt_bias;
  DenseArray d_a_log;
  int heads;
};

}  // namespace sennit::delta_rule::hopper::gdn
