// The scan for any GPU, size and dtype. Per head and piece of at most 64 tokens, with the steps d, the state S that
// enters, the gradient dS of the state that leaves, and * elementwise:
//   a = cumsum(d A)    L_ij = exp(a_i - a_j) for j <= i    e_i = exp(a_i)    w_j = exp(a_last - a_j)    G = C B^T
// Only S and dS pass from piece to piece. One kernel walks the row and leaves either in a checkpoint every 64 tokens,
// and all other work is then done for every piece at once. That moves more bytes than a fused scan, but each kernel is
// a few products of squares, which covers every size and fits the shared memory of any GPU.
#pragma once

#include "ssd/params.cuh"
#include "ssd/squares/params.cuh"

namespace sennit::ssd {

constexpr int kCutThreads = 128;
constexpr int kWalkThreads = 2 * kSquareThreads + 64;
// The windows whose squares the walk holds, in bf16 and in fp32.
constexpr int kNarrowWalkStages = 3;
constexpr int kWideWalkStages = 2;
constexpr int kFinishThreads = 512;
// The room that a kernel has for its vectors, besides its squares and its staging.
constexpr int kScanVectorBytes = 16 * kSide * 4;

// A row is cut every 64 tokens into windows. Bit i says whether a window's token i starts a sequence, or ends one.
// If pieces are aligned to their sequences, a window has those that begin in it.
struct WindowCuts {
  uint64_t starts;
  uint64_t ends;
  int32_t lead;      // its tokens that belong to the window before
  int32_t overhang;  // what its last piece has beyond it; negative if it has no piece
};

struct ScanInputs {
  TokenRows x;
  TokenRows dt;
  TokenRows b;
  TokenRows c;
  DenseArray a;
  DenseArray dt_bias;
  DenseArray d;
  DenseArray seq_idx;
  DenseArray span_ids;
  const int32_t* span_offsets;
  const float* initial_states;
  WindowCuts* cuts;   // null if each row is one sequence
  void* checkpoints;  // of S, in the operands' type
  float* unrounded;   // or null: [windows, H, P, N], the same for the spans' states
  StepRule rule;
  int32_t spans;
  int32_t initial_count;
  int32_t batch;
  int32_t tokens;
  int32_t windows;  // in a row
  int32_t heads;
  int32_t groups;
  int32_t group;
  int32_t head_size;
  int32_t state_size;
  int32_t d_per_channel;
  int32_t aligned;      // whether pieces count from each sequence's start; never with a backward
  int32_t block_heads;  // the most heads of a group that share a block's G
  int32_t head_sets;    // and so the blocks to a group
};

// What the backward adds to the inputs.
struct Retreat {
  TokenRows dy;  // behind the gate
  const float* d_final_states;
  void* checkpoints;  // of dS
};

struct WalkParams {
  ScanInputs inputs;
  Retreat retreat;
  float* last_states;  // the final states or the initial ones' gradients, or null
  int32_t backward;
};

struct SpanStateParams {
  ScanInputs inputs;
  void* const* destinations;
  int32_t dtype;
};

// With `d_out`, the kernel undoes the gate: `out` gets dz, and `dy` the gradient before the gate.
struct ScanOutputParams {
  ScanInputs inputs;
  TokenRows z;
  TokenRows d_out;
  TokenRows out;
  TokenRows dy;
};

// r_t is the gradient of d_t A.
struct ScanGradientParams {
  ScanInputs inputs;
  Retreat retreat;
  TokenRows dx;
  TokenRows db;
  TokenRows dc;
  float* d_scores;  // [groups, head sets, rows, 64]: each set's share of dG^T
  float* direct;    // [H, rows]: the gradient of d through d x
  float* crossing;  // [1 + squares across N, H, rows]: shares of r
  float* d_skips;   // [H, batch, windows, P]: shares of dD, or null
  void* d_dt;
  DenseArray da;
  DenseArray dd;
  DenseArray d_dt_bias;
};

}  // namespace sennit::ssd
