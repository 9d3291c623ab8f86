// The two products of a dense MLP that end in its activation.
#include "experts/hopper/product.cuh"

namespace sennit::experts::hopper {

SENNIT_KERNEL(kGroupedThreads, 1) mlp_up_bf16(SENNIT_PARAMS(GroupedParams) p) {
  grouped_product<DenseUp, kBFloat16>(p);
}

SENNIT_KERNEL(kGroupedThreads, 1) mlp_up_fp16(SENNIT_PARAMS(GroupedParams) p) { grouped_product<DenseUp, kFloat16>(p); }

SENNIT_KERNEL(kGroupedThreads, 1) mlp_down_backward_bf16(SENNIT_PARAMS(GroupedParams) p) {
  grouped_product<DenseDownBackward, kBFloat16>(p);
}

SENNIT_KERNEL(kGroupedThreads, 1) mlp_down_backward_fp16(SENNIT_PARAMS(GroupedParams) p) {
  grouped_product<DenseDownBackward, kFloat16>(p);
}

}  // namespace sennit::experts::hopper
