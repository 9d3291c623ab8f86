// Parameters of the kernels that run before and after a scan with spans.
#pragma once

#include "tiles/params.cuh"

namespace sennit::ssd {

constexpr int kSpanThreads = 256;
constexpr int kSpanSharedBytes = kSpanThreads / 32 * 4;

// A stack of states that the caller wants. State i leaves span indices[i], or without indices span `first_span` + i.
struct WantedStates {
  DenseArray indices;
  uint8_t* states;
  int32_t count;
  int32_t first_span;
};

struct SpanTableParams {
  DenseArray given;  // the caller's offsets
  WantedStates wanted[2];
  int32_t* offsets;        // [spans + 1]
  uint8_t** destinations;  // [spans]
  uint16_t* out;
  int64_t row_halves;  // 16-bit words in a token's row of out
  int64_t state_bytes;
  int32_t spans;
  int32_t tokens;
  int32_t padded;  // 1 if a span is added before the caller's first offset, and another after its last
};

}  // namespace sennit::ssd
