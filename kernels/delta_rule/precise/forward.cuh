// The forward of the marked heads, over whatever the chunked kernels have left for them. The grid is no larger than
// the GPU, so that it costs next to nothing when there are none.
#pragma once

#include "delta_rule/precise/scan.cuh"

namespace sennit::delta_rule::portable {

template <class Preparer>
SENNIT_DEVICE void forward(const PreciseForwardParams& p) {
  const ChunkedScanParams& scan = p.scan;
  const Recurrence& in = scan.inputs;
  if (!any_marked(scan.marks)) return;
#pragma unroll 1
  for (unsigned number = blockIdx.x; number < count_slabs(in) * in.value_heads * in.sequences; number += gridDim.x) {
    const StripWalk walk(scan, number, warp_index() % kScanWarps, false);
    const int sequence = walk.span.sequence;
    if (walk.chunks == 0 || !is_marked(scan.marks, in, sequence, walk.head)) continue;
    PreciseScan<Preparer, false>{walk}.run(
        {scan.first_state, sequence}, {scan.last_state, sequence},
        [&](const Span& chunk) {
          return walk.strip < kScanWarps ? record_of(p.tape.factors, in, chunk, walk.head) : nullptr;
        },
        [&](const Span& chunk) {
          return reinterpret_cast<StoredBlock*>(record_of(p.tape.history, in, chunk, walk.head));
        });
    sync_block();
  }
}

SENNIT_DEVICE void gdn_forward(const PreciseForwardParams& p) {
  is_wide(p.scan.inputs) ? forward<WideGdnPreparer>(p) : forward<GdnPreparer>(p);
}

}  // namespace sennit::delta_rule::portable
