// Finds where the sequences of a packed row begin.
#pragma once

#include "primitives/math.cuh"
#include "ssd/hopper/params.cuh"

namespace sennit::ssd::hopper {

SENNIT_DEVICE bool is_marked(const Marks& marks, int row, int token) {
  return marks.words && marks.words[int64_t(row) * marks.pitch + token / 32] >> token % 32 & 1;
}

// The position of the lowest bit that is set, read from that bit's exponent as a float.
SENNIT_DEVICE int lowest_bit(uint32_t bits) { return int(float_bits(float(bits & -bits)) >> 23) - 127; }

// Where the sequence of `token` ends, or `limit` if that comes first.
SENNIT_DEVICE int sequence_end(const Marks& marks, int row, int token, int limit) {
  if (!marks.words) return limit;
  const uint32_t* words = marks.words + int64_t(row) * marks.pitch;
#pragma unroll 1
  for (int next = token + 1; next < limit; next = (next | 31) + 1) {
    const uint32_t ahead = words[next / 32] >> next % 32;
    if (ahead) return min(next + lowest_bit(ahead), limit);
  }
  return limit;
}

}  // namespace sennit::ssd::hopper
