// Parameters of the portable route's chunked kernels. docs/internals/delta-rule-kernels.md explains them.
#pragma once

#include "delta_rule/portable/params.cuh"

namespace sennit::delta_rule::portable {

// Shorter keys are padded with zeros. The gated delta rule also takes twice as many, and its gradients fewer.
constexpr int kMostKeys = 128;
// With smaller heads the padding would cost more memory than the fp32 kernels need.
constexpr int kLeastHeadSize = 64;

// For each chunk and value head.
constexpr int kGdnOperandBytes = 12 * 1024 + 640;
constexpr int kKdaOperandBytes = 59 * 1024 + 512;
// A chunk's records have, for each value head and strip of 16 values, a block for every 16 keys of the state. The
// forward's history has four more, of E.
constexpr int kBlockBytes = 512;
constexpr int kErrorBlocks = 4;
constexpr int kStripHistoryBytes = (kMostKeys / 16 + kErrorBlocks) * kBlockBytes;  // with so many keys

constexpr int kScanWarps = 4;
constexpr int kGdnPrepareThreads = 128;
constexpr int kGdnPrepareHeads = 4;  // the most value heads that a block takes
// A warp for every 16 channels: the gradients, and KDA's preparation.
constexpr int kChannelThreads = 2 * kMostKeys;

// Shared memory. No GPU from compute capability 8.0 on gives a block less than 99 KB.
constexpr int kGdnPrepareBytes = 49 * 1024;
constexpr int kGdnScanBytes = 94 * 1024;
constexpr int kKdaPrepareBytes = 83 * 1024;
constexpr int kKdaScanBytes = 67 * 1024;
constexpr int kGradientBytes = 98 * 1024;
constexpr int kGradientBytes64 = 64 * 1024;
constexpr int kGradientBytes96 = 88 * 1024;

struct ChunkedPrepareParams {
  Recurrence inputs;           // KDA's k may be fp16
  const PortableStart* table;  // null unless the batch is packed
  void* operands;              // [chunks, HV]
  float* beta_active;
  Marks marks;
  int32_t always_steep;  // so that later tokens do not choose the path of earlier ones
};

// The forward scan, or in brackets the reverse scan. Null pointers stand for zeros, or for results nobody wants.
struct ChunkedScanParams {
  Recurrence inputs;
  const PortableStart* table;
  const void* operands;
  TokenRows source;          // v [do]
  const float* first_state;  // the initial state [the final state's gradient]
  float* last_state;         // the final state [the initial state's gradient]
  uint16_t* result;          // o [dv]
  void* saved;               // [chunks, HV, strips] of S and E [of Z]
  uint16_t* intermediate_states;
  int32_t intermediate_count;
  int32_t state_value_stride;
  int32_t state_key_stride;
  Marks marks;
};

struct ChunkedGradientParams {
  Recurrence inputs;
  const PortableStart* table;
  const void* operands;
  const void* history;
  void* d_states;
  TokenRows d_o;
  TokenRows dv;
  uint16_t* dq;
  uint16_t* dk;
  DenseArray dg;
  DenseArray d_beta;
  float* gate_partials;  // each chunk's share of ddt_bias and of dA_log, as [chunks, HV, 2, K or 1]; or null
  float* group_sums;     // for KDA with grouped heads, dq and dk so far, as [blocks, 2, 64 * kMostKeys]
  Marks marks;
};

}  // namespace sennit::delta_rule::portable
