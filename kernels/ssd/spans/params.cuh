// Parameters of the kernels that run before and after a scan with spans or sequences.
#pragma once

#include "slots/params.cuh"
#include "ssd/params.cuh"

namespace sennit::ssd {

constexpr int kSpanThreads = 256;

// A stack of states that the caller wants. State i leaves span indices[i], or without indices span `first_span` + i.
struct WantedStates {
  DenseArray indices;
  uint8_t* states;
  const slots::Passage* passages;  // or null. With them the stack is a pool, and state i goes to its last slot.
  int64_t pitch;                   // bytes from one entry to the next
  int32_t count;
  int32_t first_span;
};

struct SpanTableParams {
  DenseArray given;  // the caller's offsets
  DenseArray ids;    // of the spans, if they pick initial states
  int64_t initial_count;
  FaultSite faults;
  WantedStates wanted[2];
  int32_t* offsets;        // [spans + 1]
  uint8_t** destinations;  // [spans]
  uint16_t* out;
  int64_t row_halves;  // 16-bit words in a token's row of out
  int64_t state_bytes;
  int32_t spans;
  int32_t tokens;        // that a route scans
  int32_t given_tokens;  // the same, or 0
  int32_t padded;        // 1 if a span is added before the caller's first offset, and another after its last
};

// A flat result, or none.
struct Halves {
  uint16_t* data;
  int64_t count;
};

struct SequenceParams {
  DenseArray offsets;  // [sequences + 1], or null
  DenseArray ids;      // [batch, tokens], or null
  FaultSite faults;
  int32_t* new_ids;  // [tokens], where the caller gave only offsets
  Halves results[3];
  int32_t batch;
  int32_t tokens;
  int32_t sequences;
  int32_t has_initial_states;
  int32_t has_final_states;
};

}  // namespace sennit::ssd
