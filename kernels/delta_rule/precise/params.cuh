// Parameters of the precise kernels, which serve the marked heads of both routes' chunked passes.
#pragma once

#include "delta_rule/portable/chunked/params.cuh"

namespace sennit::delta_rule::portable {

constexpr int kPreciseThreads = 256;
constexpr int kPreciseSharedBytes = 99 * 1024;
// Room for the factors of a chunk's tokens. KDA also keeps its steps' T and P there.
constexpr int kGdnFactorBytes = 21 * 128;
constexpr int kKdaFactorBytes = 9 * 1024;

// One for each chunk and value head, so many bytes apart.
struct Records {
  uint8_t* data;
  int32_t stride;
};

// A marked head takes over its own records on the route's tape. Both are null if no backward will follow.
struct PreciseTape {
  Records history;  // S and E of each strip
  Records factors;
};

// The scan's `operands` and `saved` are not used.
struct PreciseForwardParams {
  ChunkedScanParams scan;
  PreciseTape tape;
};

// Nor are the gradients' `operands` and `history`. Their `d_states` have room for two windows.
struct PreciseBackwardParams {
  ChunkedScanParams scan;
  ChunkedGradientParams gradients;
  PreciseTape tape;
  float* carried;  // two states: the gradient that a sequence takes from one window into the next
  int32_t window;  // in chunks
};

}  // namespace sennit::delta_rule::portable
