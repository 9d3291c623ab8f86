// The precise forward for a launch that overlaps the tuned one, which hides most of its cost where nothing is marked.
#include "delta_rule/precise/forward.cuh"

namespace sennit::delta_rule::portable {

SENNIT_KERNEL(kPreciseThreads, 1) gdn_hopper_precise_forward(SENNIT_PARAMS(PreciseForwardParams) p) {
  prefetch_line(p.scan.marks.heads), wait_for_previous_grid();
  gdn_forward(p);
}
SENNIT_KERNEL(kPreciseThreads, 1) kda_hopper_precise_forward(SENNIT_PARAMS(PreciseForwardParams) p) {
  prefetch_line(p.scan.marks.heads), wait_for_previous_grid();
  forward<KdaPreparer>(p);
}

}  // namespace sennit::delta_rule::portable
