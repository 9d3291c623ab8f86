// Lets the gradients start on the SMs that the reverse scan leaves idle, and follow it from the last chunk to the
// first.
#pragma once

#include "delta_rule/portable/chunked/params.cuh"

namespace sennit::delta_rule::portable {

// Both count the scan's blocks, from zero. They are null if the gradients start after it has ended.
struct Relay {
  int* ended;
  int* finished;  // [chunks, H]: dV and Z are stored
};

struct RelayedGradientParams {
  ChunkedGradientParams gradients;
  Relay relay;
};

}  // namespace sennit::delta_rule::portable
