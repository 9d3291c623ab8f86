// The gated RMS norm, for each way of moving channels.
#include "layer/norm.cuh"

namespace sennit::layer {

SENNIT_KERNEL(kNormThreads, 1) layer_norm_forward_bf16(SENNIT_PARAMS(NormParams) p) {
  norm_pieces<kBFloat16, false>(p);
}
SENNIT_KERNEL(kNormThreads, 1) layer_norm_forward_fp16(SENNIT_PARAMS(NormParams) p) { norm_pieces<kFloat16, false>(p); }
SENNIT_KERNEL(kNormThreads, 2) layer_norm_forward_any(SENNIT_PARAMS(NormParams) p) { norm_singles<false>(p); }

SENNIT_KERNEL(kNormThreads, 1) layer_norm_backward_bf16(SENNIT_PARAMS(NormParams) p) {
  norm_pieces<kBFloat16, true>(p);
}
SENNIT_KERNEL(kNormThreads, 1) layer_norm_backward_fp16(SENNIT_PARAMS(NormParams) p) { norm_pieces<kFloat16, true>(p); }
SENNIT_KERNEL(kNormThreads, 2) layer_norm_backward_any(SENNIT_PARAMS(NormParams) p) { norm_singles<true>(p); }

}  // namespace sennit::layer
