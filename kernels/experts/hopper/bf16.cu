// The experts' six products in bf16.
#include "experts/hopper/product.cuh"

namespace sennit::experts::hopper {

SENNIT_KERNEL(kGroupedThreads, 1) experts_up_bf16(SENNIT_PARAMS(GroupedParams) p) { grouped_product<Up, kBFloat16>(p); }

SENNIT_KERNEL(kGroupedThreads, 1) experts_down_bf16(SENNIT_PARAMS(GroupedParams) p) {
  grouped_product<Down, kBFloat16>(p);
}

SENNIT_KERNEL(kGroupedThreads, 1) experts_down_backward_bf16(SENNIT_PARAMS(GroupedParams) p) {
  grouped_product<DownBackward, kBFloat16>(p);
}

SENNIT_KERNEL(kGroupedThreads, 1) experts_up_backward_bf16(SENNIT_PARAMS(GroupedParams) p) {
  grouped_product<UpBackward, kBFloat16>(p);
}

SENNIT_KERNEL(kGroupedThreads, 1) experts_down_gradient_bf16(SENNIT_PARAMS(GroupedParams) p) {
  grouped_product<DownGradient, kBFloat16>(p);
}

SENNIT_KERNEL(kGroupedThreads, 1) experts_up_gradient_bf16(SENNIT_PARAMS(GroupedParams) p) {
  grouped_product<UpGradient, kBFloat16>(p);
}

}  // namespace sennit::experts::hopper
