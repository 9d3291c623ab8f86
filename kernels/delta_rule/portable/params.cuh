// Parameters of the portable route. Results and buffers are dense; a "row" is one of the B * T tokens.
#pragma once

#include "delta_rule/recurrence/params.cuh"

namespace sennit::delta_rule {

// Tokens between checkpoints.
constexpr int kPortableChunk = 64;
// Tokens that a block stages in shared memory at a time.
constexpr int kPortableStep = 8;
// A block holds this many lines of a state, each as long as the block has threads.
constexpr int kPortableLines = 64;
// In the scans for a scalar gate it holds one line for so many threads.
constexpr int kPortableScalarThreadsToLine = 4;
// Threads in a block of the kernels that finish the gradients.
constexpr int kPortableFinishThreads = 256;

// Bytes of shared memory: so many for each thread, and so many more.
constexpr int kPortableThreadBytes = 3 * kPortableStep * 4;
constexpr int kPortableScanBytes = (3 * kPortableLines + 1) * kPortableStep * 4;
constexpr int kPortableGradientBytes = (6 * kPortableStep + kPortableChunk) * kPortableLines * 4;

// Where a packed sequence starts. Entry N of the table tells where the last one ends. A brief one has no chunks.
struct PortableStart {
  int32_t token;
  int32_t chunk;
};

struct PortableTableParams {
  DenseArray offsets;
  PortableStart* table;
  int32_t sequences;
  int32_t tokens;
  int32_t brief_tokens;
};

// The forward scan, or in brackets the reverse scan. Null pointers stand for zeros, or for results nobody wants.
struct PortableScanParams {
  Recurrence inputs;
  const PortableStart* table;  // null unless the batch is packed
  TokenRows source;            // v [do]
  const float* first_state;    // the initial state [the final state's gradient]
  float* last_state;           // the final state [the initial state's gradient]
  void* result;                // o [dv]
  float* errors;               // u [de], as [rows, HV, V]
  float* checkpoints;          // S entering [Z leaving] each chunk, as [chunks, HV, V, K]
  float* norms;                // [the factors that made q and k, as [rows, H, 2]]
  float* beta_active;
  void* intermediate_states;
  int32_t intermediate_count;
  int32_t state_value_stride;
  int32_t state_key_stride;
};

struct PortableGradientParams {
  Recurrence inputs;
  const PortableStart* table;
  TokenRows d_o;
  const float* errors;
  const float* d_errors;
  const float* checkpoints;
  const float* d_checkpoints;
  const float* norms;
  float* head_dq;        // of the scaled, normalised q, as [rows, HV, K]
  float* head_dk;        // of the normalised k, likewise
  float* gate_partials;  // each chunk's share of ddt_bias and of dA_log, as [chunks, HV, 2, K]
  float* gate_shares;    // each block's share of a scalar gate's dg, as [rows, HV, ceil(K / 64)]; else null
  void* dq;
  void* dk;
  void* dg;
  DenseArray d_beta;
  int32_t rows;
  int32_t first_value;  // a launch that starts after 0 adds to what the one before it left
};

struct PortableGateSumParams {
  Recurrence inputs;
  const PortableStart* table;
  const float* partials;  // [chunks, HV, 2, width]
  DenseArray d_a_log;
  DenseArray d_dt_bias;
  int32_t width;
  int32_t scalar_gate;  // whether ddt_bias is summed over that width, as dA_log always is
  int32_t extra_rows;   // if not 0, the partials have so many rows, and their sums add to what the results hold
};

}  // namespace sennit::delta_rule
