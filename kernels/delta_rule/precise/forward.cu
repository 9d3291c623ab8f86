// The precise forward for any GPU.
#include "delta_rule/precise/forward.cuh"

namespace sennit::delta_rule::portable {

SENNIT_KERNEL(kPreciseThreads, 1) gdn_precise_forward(SENNIT_PARAMS(PreciseForwardParams) p) { gdn_forward(p); }
SENNIT_KERNEL(kPreciseThreads, 1) kda_precise_forward(SENNIT_PARAMS(PreciseForwardParams) p) {
  forward<KdaPreparer>(p);
}

}  // namespace sennit::delta_rule::portable
