// The chunked kernels mark the heads that they cannot serve as they read beta.
#pragma once

#include "delta_rule/recurrence/params.cuh"

namespace sennit::delta_rule {

SENNIT_DEVICE bool needs_mark(const Marks& marks, float b) { return b > 1.0f && marks.heads; }

SENNIT_DEVICE void mark(const Marks& marks, const Recurrence& in, int sequence, int head) {
  marks.heads[0] = marks.heads[1 + int64_t(sequence) * in.value_heads + head] = 1;
}

SENNIT_DEVICE bool any_marked(const Marks& marks) { return marks.heads && marks.heads[0]; }

// For a forward, whose results for such a head the precise kernels would replace.
SENNIT_DEVICE bool has_own_mark(const Marks& marks, const Recurrence& in, int sequence, int head) {
  return marks.heads && marks.heads[1 + int64_t(sequence) * in.value_heads + head];
}

// The value heads of a key head share dq and dk, so one mark counts for them all.
SENNIT_DEVICE bool is_marked(const Marks& marks, const Recurrence& in, int sequence, int head) {
  if (!any_marked(marks)) return false;
  const uint8_t* group = marks.heads + 1 + int64_t(sequence) * in.value_heads + head / in.group * in.group;
  int marked = 0;
#pragma unroll 1
  for (int member = 0; member < in.group; ++member) marked |= group[member];
  return marked;
}

// Whether a block of a chunked scan must leave its head to the precise kernels. One that does also resets their
// progress, which spares every other backward a memset.
SENNIT_DEVICE bool hands_over(const Marks& marks, const Recurrence& in, int sequence, int head) {
  if (!is_marked(marks, in, sequence, head)) return false;
  if (marks.progress && threadIdx.x == 0) *marks.progress = {};
  return true;
}

}  // namespace sennit::delta_rule
