// What the host tells the tuned Mamba-2 kernels. docs/internals/ssd-kernels.md explains them.
#pragma once

#include "ssd/params.cuh"

namespace sennit::ssd::hopper {

constexpr int kChunk = 64;    // the most tokens that a scan takes at a time
constexpr int kWindow = 128;  // tokens between checkpoints
constexpr int kWidth = 64;    // a slab is this many of a head's P channels, and a slice this many of the N

constexpr int kScanThreads = 512;
constexpr int kGradientThreads = 512;
constexpr int kLargeSharedBytes = 227 * 1024;

constexpr int kHelperThreads = 256;
constexpr int kFinishHeads = 32;
constexpr int kHelperSharedBytes = 18 * 1024;

// Sources of a chunk's state. Any other is the index of an initial state.
constexpr int kCarried = -2;
constexpr int kZeros = -1;

// Consecutive tokens of one sequence.
struct Chunk {
  int begin;
  int length;
  int source;  // of the state that enters it
  int span;    // that it ends, or -1
};

// The chunks of every row. Without a table, a row is one sequence that is cut at every multiple of 64.
struct ChunkTable {
  Chunk* chunks;  // [batch, pitch]
  int* counts;    // [batch]
  int pitch;
};

// One bit for each token, which is set if a new sequence starts there. Null if rows are not packed.
struct Marks {
  uint32_t* words;  // [batch, pitch]
  int pitch;
};

struct Sizes {
  int tokens;
  int windows;  // in a row
  int heads;
  int head_size;
  int slabs;  // in a head
  int group;  // heads in a group
  int slices;
  int shares;  // blocks of the gradient kernel that visit a slab in a window
};

// What a token's step and decay come from.
struct Steps {
  TokenRows dt;
  DenseArray a;
  DenseArray dt_bias;
  StepRule rule;
};

// How the walks of a scan, one for each slab of each row, are cut into pieces.
constexpr int kPieceLength = 16;
struct Division {
  int walks;
  int pieces;
  int lead;       // the length of the first piece, if kPieceLength is that of the others
  int summaries;  // 0 if the pieces run one after the other, and else one for each but the first and the last
};

// What the blocks of a scan tell each other. There are 1 + summaries slots for each walk, and each has a part for each
// of four warps. The counter and the flags start as zeros. The counter is null if each block has one whole walk.
struct Relay {
  int* legs_taken;
  int* flags;     // [batch, slots, all slabs, 4]: 1 + the piece that was last written
  float* shares;  // the same shape
  float* states;  // the same, times [16, N]
};

// The forward scan, or the backward one with dY for x and with B and C exchanged.
struct SsdScanParams {
  TensorMap x;
  TensorMap writer;  // B, which writes x into the state
  TensorMap reader;  // C
  TensorMap out_map;
  uint16_t* out;
  Sizes sizes;
  Steps steps;
  DenseArray d;
  int d_per_channel;
  int reverse;
  ChunkTable table;
  Division division;
  Relay relay;
  const float* initial_states;
  float* final_states;
  void* checkpoints;             // [batch, windows, all slabs, slices] panels, or null
  const uint64_t* destinations;  // of the state that leaves each span
  int destination_dtype;
};

struct SsdGradientParams {
  TensorMap x;
  TensorMap dy;
  TensorMap b;
  TensorMap c;
  Sizes sizes;
  Steps steps;
  Marks marks;
  const void* states;    // the checkpoints of the forward scan
  const void* d_states;  // and of the backward scan
  int parts;             // blocks that share the heads of a group
  int64_t rows;          // batch times tokens
  DenseArray db;         // [parts, rows, groups, N]: bf16 if there is one part, and else fp32
  DenseArray dc;
  float* d_steps;      // [all slabs, shares, rows]: shares of the gradient of d
  float* window_sums;  // [batch, windows, all slabs, shares, 2]: shares of dA and of dD
};

struct SsdMarkParams {
  DenseArray seq_idx;
  Marks marks;
  int tokens;
  int64_t words;  // in all rows
};

struct SsdScheduleParams {
  ChunkTable table;
  Marks marks;
  int tokens;
  const int* offsets;  // of the spans, or null
  int spans;
  DenseArray ids;
  int initial_count;
  int aligned;  // without spans: whether chunks count from each sequence's start, and not from the row's
};

// out = y silu(z). With `d_out`, dy goes to `out` instead, and dz is written too.
struct SsdGateParams {
  const uint16_t* y;
  TokenRows z;
  TokenRows d_out;
  uint16_t* out;
  uint16_t* dz;
  Sizes sizes;
  const int* offsets;  // of the spans, or null
  int spans;
};

struct SsdFinishParams {
  Sizes sizes;
  Steps steps;
  int64_t rows;
  const float* d_steps;
  DenseArray d_dt;
  float* bias_sums;  // [batch, windows, heads]
};

struct SsdSkipParams {
  Sizes sizes;
  TokenRows x;
  TokenRows dy;
  float* channel_sums;  // [batch, windows, heads, P]: shares of a dD that has a value for each channel
};

struct SsdHeadSumParams {
  Sizes sizes;
  int64_t windows;  // in all rows
  const float* window_sums;
  const float* bias_sums;
  const float* channel_sums;  // null unless D has a value for each channel
  DenseArray da;
  DenseArray dd;
  DenseArray d_dt_bias;
};

struct SsdPartSumParams {
  const float* parts[2];
  uint16_t* sums[2];
  int64_t size;  // of a sum
  int count;
};

}  // namespace sennit::ssd::hopper
