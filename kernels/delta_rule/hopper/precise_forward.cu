// The precise forward for a launch that overlaps the tuned one, which hides most of its cost where nothing is marked.
#include "delta_rule/precise/forward.cuh"

namespace sennit::delta_rule::portable {

// The tuned forward may or may not have seen a head's mark in time to skip it. So what the precise forward leaves of
// its records is zeroed, by the block that will write the factors there.
SENNIT_DEVICE void clear_marked_records(const PreciseForwardParams& p) {
  const Recurrence& in = p.scan.inputs;
  const Records& factors = p.tape.factors;
  if (!factors.data || !any_marked(p.scan.marks)) return;
  const int pieces = (factors.stride - (factors.data - p.tape.history.data)) / sizeof(Vector<uint32_t, 4>);
#pragma unroll 1
  for (unsigned number = blockIdx.x; number < count_slabs(in) * in.value_heads * in.sequences; number += gridDim.x) {
    const StripWalk walk(p.scan, number, 0, false);
    if (walk.strip > 0 || !is_marked(p.scan.marks, in, walk.span.sequence, walk.head)) continue;
#pragma unroll 1
    for (int turn = 0; turn < walk.chunks; ++turn) {
      auto* record = reinterpret_cast<Vector<uint32_t, 4>*>(record_of(factors, in, walk.chunk_at(turn), walk.head));
#pragma unroll 1
      for (int i = threadIdx.x; i < pieces; i += kPreciseThreads) record[i] = {};
    }
  }
  sync_block();
}

SENNIT_KERNEL(kPreciseThreads, 1) gdn_hopper_precise_forward(SENNIT_PARAMS(PreciseForwardParams) p) {
  prefetch_line(p.scan.marks.heads), wait_for_previous_grid();
  clear_marked_records(p);
  gdn_forward(p);
}
SENNIT_KERNEL(kPreciseThreads, 1) kda_hopper_precise_forward(SENNIT_PARAMS(PreciseForwardParams) p) {
  prefetch_line(p.scan.marks.heads), wait_for_previous_grid();
  clear_marked_records(p);
  forward<KdaPreparer>(p);
}

}  // namespace sennit::delta_rule::portable
