// Checks the offsets of a packed batch. One that is bad spoils the whole call.
#pragma once

#include "attention/offsets/params.cuh"
#include "faults/checks.cuh"

namespace sennit::attention::offsets {

// Whether offset i, of 0 to `sequences`, is bad on either side. It has no branch, so a loop overlaps its loads.
SENNIT_DEVICE bool is_bad(const OffsetCheck& c, int i) {
  bool bad = false;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const uint32_t* offsets = static_cast<const uint32_t*>(c.offsets[side].data);
    const uint32_t own = offsets[i], length = own - offsets[max(i - 1, 0)];
    bad |= (own > uint32_t(i ? c.tokens[side] : 0)) | (length > uint32_t(c.longest[side]));
  }
  return bad;
}

// For all threads of one block, once an offset is bad: reports the first, and fills the results with NaN.
SENNIT_DEVICE void refuse(const OffsetCheck& c) {
#pragma unroll 1
  for (int side = 0; side < 2; ++side) {
    if (!check_offsets(c.faults[side], c.offsets[side], c.sequences, c.tokens[side], true)) break;
    const int32_t* offsets = static_cast<const int32_t*>(c.offsets[side].data);
#pragma unroll 1
    for (int i = 0; i < c.sequences && threadIdx.x == 0; ++i) {
      const int length = offsets[i + 1] - offsets[i];
      if (length <= c.longest[side]) continue;
      report(c.faults[side], {kFaultLength, i, length, 0, c.max_seqlen[side]});
      break;
    }
  }
#pragma unroll 1
  for (int result = 0; result < 3; ++result) {
    for (int64_t i = threadIdx.x; i < c.halves[result]; i += blockDim.x) c.results[result][i] = 0x7fff;
  }
}

}  // namespace sennit::attention::offsets
