// What the host and a runner's step tell each other, through mapped host memory.
#pragma once

#include "primitives/base.cuh"

namespace sennit::runner {

constexpr int kRelayThreads = 256;

// What a row does in this step.
struct Request {
  int32_t slot;    // negative: nothing
  int32_t length;  // before the step
  int32_t token;   // negative: the one that was just chosen
  int32_t page;    // which takes the new key
};

struct Reply {
  int32_t token;  // negative if there was none to choose, and then the row does nothing
  float log_prob;
};

// The first three are in mapped memory. The others have an entry for each row.
struct RelayParams {
  const Request* requests;
  Reply* replies;
  uint32_t* posted;
  const float* log_probs;
  int32_t* tokens;
  int32_t* slots;
  int32_t* lengths;
  int32_t* positions;  // of the next choice
  int32_t* table;      // or null
  int32_t table_width;
  int32_t page_tokens;
  int32_t rows;
};

}  // namespace sennit::runner
