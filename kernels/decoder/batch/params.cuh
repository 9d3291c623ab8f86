// The sequences of a pass, and the kernels that move things between them and their pools.
#pragma once

#include "decoder/params.cuh"
#include "faults/params.cuh"

namespace sennit::decoder {

// The faults of the row `index`.
constexpr int kFaultToken = kOwnFaults;      // its token is not among `high`
constexpr int kFaultRoom = kOwnFaults + 1;   // its length is not below the capacity `high`
constexpr int kFaultStart = kOwnFaults + 2;  // its first key lies past its length `high`
constexpr int kFaultTable = kOwnFaults + 3;  // its page number `low` is not among `high`

// Checked indices, with an entry for each sequence. One with a negative slot is skipped.
struct BatchRows {
  int32_t* slots;
  int32_t* lengths;        // before the pass
  int32_t* ends;           // after it
  int32_t* starts;         // the first key that counts
  int32_t* homes;          // the row of the table, or else of the pools
  int32_t* positions;      // one for each token
  const int32_t* offsets;  // null in a step, where token n is sequence n
  const int32_t* owners;   // likewise; each token's sequence
  const int32_t* table;    // or null
  int32_t count;
  int32_t table_pitch;
  int32_t page_size;
  int32_t pages;  // in the pools
};

struct BeginParams {
  BatchRows rows;
  DenseArray tokens;
  DenseArray lengths;
  DenseArray positions;  // or null, like the next two
  DenseArray starts;
  DenseArray slots;
  FaultSite faults;
  const void* embedding;
  void* x;
  int32_t slot_count;  // 0 for a model without states
  int32_t capacity;
  int32_t vocabulary;
  int32_t columns;
  int32_t dtype;
};

constexpr int kMoveWords = 4096;  // of one block

struct MoveStatesParams {
  BatchRows rows;
  uint32_t* pool;
  uint32_t* states;  // [sequences, words]
  int64_t slot_pitch;
  int32_t words;
  bool gathers;   // from the pool, and zeros for a sequence that has no past
  bool at_edges;  // only for the sequences whose last chunk is full
};

struct StoreKeysParams {
  BatchRows rows;
  TokenRows fresh;
  TokenRows pool;
  FaultSite faults;
  int32_t heads;
  int32_t size;
};

constexpr int kMostTaps = 4;

// A causal convolution with SiLU, and the pool [slots, taps - 1, channels] of its last inputs.
struct Filters {
  DenseArray weight;  // [channels, taps]
  DenseArray bias;    // or null
  void* history;
  int64_t slot_pitch;
  int32_t channels;
  int32_t taps;
};

struct EdgesParams {
  BatchRows rows;
  Filters filters;
  const void* x;
  void* out;
  int64_t pitch;
  int32_t dtype;
};

}  // namespace sennit::decoder
