// Parameters of the kernel that ends a chunked pass over a packed batch.
#pragma once

#include "faults/params.cuh"

namespace sennit::delta_rule {

constexpr int kCloseThreads = 256;
constexpr int kMostClosed = 8;
constexpr int kStateChunk = 64;  // tokens between intermediate states

// The offsets give `value` chunks, and there are `high` intermediate states.
constexpr int kFaultChunks = kOwnFaults;
// In batch_invariant, a given b is above 1.
constexpr int kFaultBeta = kOwnFaults + 9;

// What a result has a row for.
constexpr int kRowForToken = 0;
constexpr int kRowForChunk = 1;
constexpr int kAllRowsUsed = 2;

// A dense result of any float dtype. Its lengths count 16 bits.
struct ClosedResult {
  uint16_t* data;
  int64_t length;
  int64_t row_length;
  int32_t rows;
};

struct CloseParams {
  ClosedResult results[kMostClosed];
  DenseArray offsets;
  FaultSite faults;
  int32_t count;  // of results
  int32_t sequences;
  int32_t tokens;
  int32_t fewest_chunks;
  int32_t most_chunks;  // or -1 without intermediate states
};

// o and the final state are dense, and a head's state is a run of `state_size`.
struct BetaCheckParams {
  TokenRows beta;
  DenseArray offsets;  // or null
  DenseArray o;
  DenseArray final_state;  // or null
  FaultSite faults;
  int32_t state_size;
  int32_t sequences;
  int32_t tokens;
  int32_t heads;
  int32_t value_size;
};

struct MarkAllParams {
  uint8_t* marks;      // as in Marks
  DenseArray offsets;  // or null
  int64_t count;       // of sequences times heads
  int32_t heads;
  int32_t tokens;
};

}  // namespace sennit::delta_rule
