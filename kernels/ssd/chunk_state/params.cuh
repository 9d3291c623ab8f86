// Parameters of the three chunk functions.
#pragma once

#include "ssd/params.cuh"
#include "ssd/squares/params.cuh"

namespace sennit::ssd {

constexpr int kCumsumThreads = 256;
// What a block takes at a time.
constexpr int kCumsumHeads = 16;
constexpr int kCumsumTokens = 128;
constexpr int kCumsumSharedBytes = kCumsumHeads * (kCumsumTokens + 4) * 4;

// The squares of B, side by side, that a block multiplies by one of x.
constexpr int kChunkStateSquares = 2;
constexpr int kVarlenStateSquares = 1;
// Shared memory besides those squares.
constexpr int kChunkStateFixedBytes = kStagingBytes + kSide * 4;

// A running sum of log decays is this many times larger than its rounding, at least.
constexpr int kRoundingRatio = 1 << 18;

struct CumsumParams {
  const void* dt;
  int64_t token_stride;
  int64_t head_stride;
  DenseArray a;
  DenseArray dt_bias;
  DenseArray offsets;
  float* da_cumsum;
  float* dt_out;
  FaultSite faults;
  StepRule rule;
  int32_t dtype;
  int32_t tokens;
  int32_t heads;
  int32_t chunk_size;
};

struct ChunkInputs {
  TokenRows x;
  TokenRows b;
  const float* dt;         // [H, K, Q]
  const float* da_cumsum;  // [H, K, Q]
  FaultSite faults;
  int32_t tokens;
  int32_t heads;
  int32_t group;
  int32_t head_size;
  int32_t state_size;
  int32_t chunks;
  int32_t chunk_size;
  int32_t first_state;  // that of the blocks with z = 0
};

struct ChunkStateParams {
  ChunkInputs inputs;
  DenseArray offsets;
  DenseArray states;
};

struct VarlenStateParams {
  ChunkInputs inputs;
  DenseArray cu_seqlens;
  DenseArray last_chunks;  // null in fixed mode
  DenseArray chunk_offsets;
  DenseArray chunk_states;
  DenseArray initial_states;
  void* states;
};

}  // namespace sennit::ssd
