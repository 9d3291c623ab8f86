// What the host tells the tuned KDA kernels. docs/internals/delta-rule-kernels.md explains them.
#pragma once

#include "delta_rule/portable/params.cuh"

namespace sennit::delta_rule::hopper {

constexpr int kChunk = 64;
constexpr int kHeadSize = 128;
constexpr int kStateSize = kHeadSize * kHeadSize;

constexpr int kForwardThreads = 512;
constexpr int kBackwardThreads = 384;
constexpr int kScanSharedBytes = 227 * 1024;
constexpr int kRecordBytes = 65 * 1024 + 768;  // of a ChunkRecord

constexpr int kTapeAlignment = 256;

constexpr int kHelperThreads = 256;
constexpr int kScheduleSharedBytes = 38 * 1024;
constexpr int kMarkTokens = 16;  // that the schedule reads of each head of a sequence
constexpr int kChainColumns = 32;
constexpr int kChainSharedBytes = 32 * 1024;

// A run of whole chunks that one block walks for each head: a sequence, or one piece of a sequence that was cut.
struct Segment {
  int sequence;
  int batch;
  int begin;        // the first token
  int length;       // in tokens
  int first_chunk;  // counted over all sequences
  int piece;
  int pieces;  // of the sequence; 0 marks an unused entry
  int cut;     // its place among the pieces of all sequences that were cut
};

// Dense bf16 [batch, tokens, heads, 128].
struct DenseRows {
  TensorMap map;
  uint16_t* data;
};

struct InputMaps {
  TensorMap q;
  TensorMap k;
  TensorMap g;  // an fp32 gate is only prefetched through it
};

// A forward's launches of its scan.
constexpr int kOnlyPass = 0;
constexpr int kFirstPass = 1;  // over the table of cuts
constexpr int kSecondPass = 2;

// What a batch-invariant call changes in KDA's arithmetic.
struct Mode {
  int whole_states;  // no fraction of G passes a chunk's edge, so a later call can go on from any of them
  int always_steep;  // so that later tokens do not choose an earlier one's anchors
};

struct ScanForwardParams {
  Recurrence inputs;
  int values_first;  // whether the caller's states are [V, K]
  InputMaps maps;
  TensorMap v;
  DenseRows o;
  const Segment* segments;
  const float* initial_state;
  float* final_state;
  float* boundaries;   // [cuts, heads, K, V]: the state that leaves each piece
  float* transitions;  // [cuts, heads, K, K]: what each piece does to the state that enters it
  void* records;       // [chunks, heads], or null
  float* beta_active;
  uint16_t* intermediate_states;
  int intermediate_chunks;
  int pass;
  Mode mode;
  Marks marks;
};

struct ScanBackwardParams {
  Recurrence inputs;
  int values_first;  // whether the caller's states are [V, K]
  InputMaps maps;
  TensorMap d_o;
  DenseRows dq;  // for each value head
  DenseRows dk;
  DenseRows dv;
  DenseRows dg;  // with an fp32 gate, data holds floats and the map is unused
  const Segment* segments;
  int segment_count;
  const Segment* cuts;
  const void* records;
  const float* d_final_state;
  float* d_initial_state;
  float* boundaries;    // [cuts, heads, K, V]: the gradient of the state that enters each piece
  float* slice_states;  // [cuts, heads, K, V]: that of the state that leaves each slice, as the scan holds it
  float* gate_sums;     // [blocks, 2, K]: each one's share of ddt_bias and of dA_log
  DenseArray d_beta;
  Mode mode;
  Marks marks;
};

struct ScheduleParams {
  DenseArray offsets;  // null for a dense batch
  int sequences;
  int tokens;
  int fewest_tokens;  // a sequence with fewer gets no segment
  int piece_chunks;   // a sequence of more chunks is cut
  int worth_cutting;  // if the longest has at least this many
  Segment* segments;  // longest first
  int max_segments;
  Segment* cuts;  // the pieces of sequences that were cut, in order
  int max_cuts;
  PortableStart* starts;  // for the precise kernels; null for a dense batch
  Marks marks;
  TokenRows beta;
  float beta_ceiling;
  int heads;
};

struct ChainParams {
  const Segment* cuts;
  const float* transitions;
  float* boundaries;
  int heads;
  int least_pieces;  // of a sequence that needs a chain
};

struct GroupSumParams {
  const uint16_t* parts[2];
  uint16_t* sums[2];
  int64_t rows;  // tokens times key heads
  int group;
};

// The shares of ddt_bias and of dA_log that the precise kernels found for the marked heads.
struct MarkedShares {
  Recurrence inputs;
  const PortableStart* table;
  Marks marks;
  const float* partials;  // [chunks, HV, 2, K or 1]
};

struct GateSumParams {
  const float* gate_sums;
  DenseArray d_dt_bias;
  DenseArray d_a_log;
  int rows;  // of gate_sums, each with all heads
  int heads;
  MarkedShares marked;
};

}  // namespace sennit::delta_rule::hopper
