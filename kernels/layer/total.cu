// The sum of partial sums, for any GPU.
#include "layer/total.cuh"

namespace sennit::layer {

SENNIT_KERNEL(32 * kTotalLanes, 1) layer_total(SENNIT_PARAMS(TotalParams) p) { add_up_parts(p); }

}  // namespace sennit::layer
