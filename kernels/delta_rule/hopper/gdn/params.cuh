// What the host tells the gated delta rule's tuned kernels. docs/internals/delta-rule-kernels.md explains them.
#pragma once

#include "delta_rule/hopper/params.cuh"
#include "slots/params.cuh"

namespace sennit::delta_rule::hopper::gdn {

constexpr int kHistoryBytes = 48 * 1024 + 21 * 128;  // of a ChunkHistory
constexpr int kScanThreads = 512;

// Backwards, x is do, out is dv, and each state is its gradient.
struct GdnScanParams {
  Recurrence inputs;
  int values_first;  // whether the caller's states are [V, K]
  TensorMap q;
  TensorMap k;
  TensorMap x;
  DenseRows out;
  const Segment* segments;  // null in the first launch of a dense batch's forward
  int pass;
  const float* first_state;
  float* last_state;
  float* boundaries;    // [cuts, heads, K, V]: the state with which the scan leaves each piece
  float* transitions;   // [cuts, heads, K, K]
  float* slice_states;  // [cuts, heads, K, V]: backwards, the state with which the scan enters each slice
  void* history;        // [chunks, heads] of ChunkHistory; a forward may have none
  int* tallies;         // which the backward's first pass zeroes for its second
  int tally_count;
  float* beta_active;
  uint16_t* intermediate_states;
  int intermediate_chunks;
  Marks marks;
  const slots::Passage* passages;  // or null. With them the first and the last states are slots of one pool.
  int64_t slot_stride;
  int ahead;  // from a block to the one whose slot it prefetches
};

// The last three start as zeros.
struct GdnBackwardParams {
  GdnScanParams scan;
  int segment_count;
  const Segment* cuts;
  DenseRows dq;
  DenseRows dk;
  int sharing;  // how many neighbouring value heads add up in each head of dq and dk
  DenseArray dg;
  DenseArray d_beta;
  float* gate_sums;  // [blocks, 2]: each one's share of ddt_bias and of dA_log; or null
  int* blocks_started;
  int* chunks_sent;  // [blocks]
};

// A block takes a head.
struct GdnGateSumParams {
  const float* gate_sums;  // [rows, heads, 2]
  int rows;
  DenseArray d_dt_bias;
  DenseArray d_a_log;
  MarkedShares marked;
};

}  // namespace sennit::delta_rule::hopper::gdn
