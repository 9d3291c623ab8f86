// What the check of a packed batch's offsets needs. Each pair is for the queries and for the keys.
#pragma once

#include "faults/params.cuh"

namespace sennit::attention::offsets {

constexpr int kCheckThreads = 1024;

// A sequence is `value` long, but max_seqlen is `high`.
constexpr int kFaultLength = kOwnFaults;

struct OffsetCheck {
  FaultSite faults[2];
  DenseArray offsets[2];
  int32_t tokens[2];
  int32_t max_seqlen[2];
  int32_t longest[2];  // that is computed right: the host dropped the sides of the window that max_seqlen cannot reach
  int32_t sequences;
  uint16_t* results[3];  // all that the pass writes, each dense
  int64_t halves[3];     // their sizes, in 16 bits
};

}  // namespace sennit::attention::offsets
