// The experts' six products in fp16.
#include "experts/hopper/product.cuh"

namespace sennit::experts::hopper {

SENNIT_KERNEL(kGroupedThreads, 1) experts_up_fp16(SENNIT_PARAMS(GroupedParams) p) { grouped_product<Up, kFloat16>(p); }

SENNIT_KERNEL(kGroupedThreads, 1) experts_down_fp16(SENNIT_PARAMS(GroupedParams) p) {
  grouped_product<Down, kFloat16>(p);
}

SENNIT_KERNEL(kGroupedThreads, 1) experts_down_backward_fp16(SENNIT_PARAMS(GroupedParams) p) {
  grouped_product<DownBackward, kFloat16>(p);
}

SENNIT_KERNEL(kGroupedThreads, 1) experts_up_backward_fp16(SENNIT_PARAMS(GroupedParams) p) {
  grouped_product<UpBackward, kFloat16>(p);
}

SENNIT_KERNEL(kGroupedThreads, 1) experts_down_gradient_fp16(SENNIT_PARAMS(GroupedParams) p) {
  grouped_product<DownGradient, kFloat16>(p);
}

SENNIT_KERNEL(kGroupedThreads, 1) experts_up_gradient_fp16(SENNIT_PARAMS(GroupedParams) p) {
  grouped_product<UpGradient, kFloat16>(p);
}

}  // namespace sennit::experts::hopper
