// Lets the sums of ddt_bias and dA_log take in what the precise kernels found.
#pragma once

#include "delta_rule/hopper/params.cuh"
#include "delta_rule/portable/sequences.cuh"
#include "delta_rule/recurrence/marks.cuh"

namespace sennit::delta_rule::hopper {

// Calls visit(index into [chunks, HV]) for every `step`th chunk from the `first` on, of each sequence that is marked.
template <class Visit>
SENNIT_DEVICE void for_marked_chunks(const MarkedShares& shares, int head, int first, int step, Visit visit) {
  if (!any_marked(shares.marks)) return;
  const Recurrence& in = shares.inputs;
  for (int sequence = 0; sequence < in.sequences; ++sequence) {
    if (!is_marked(shares.marks, in, sequence, head)) continue;
    const portable::Span span = portable::sequence_span(in, shares.table, sequence);
#pragma unroll 8
    for (int chunk = first; chunk < portable::count_chunks(span.end - span.start); chunk += step) {
      visit(int64_t(span.first_chunk + chunk) * in.value_heads + head);
    }
  }
}

}  // namespace sennit::delta_rule::hopper
