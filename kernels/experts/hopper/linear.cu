// A dense product with one order of summation.
#include "experts/hopper/product.cuh"

namespace sennit::experts::hopper {

SENNIT_KERNEL(kGroupedThreads, 1) linear_bf16(SENNIT_PARAMS(GroupedParams) p) {
  grouped_product<Kind<kByTransposed, kGatherNone, kStore, true>, kBFloat16>(p);
}

}  // namespace sennit::experts::hopper
