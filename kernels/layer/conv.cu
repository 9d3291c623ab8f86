// The causal convolution, for each way of moving channels.
#include "layer/conv.cuh"

namespace sennit::layer {

SENNIT_KERNEL(kConvThreads, kConvForwardBlocks) layer_conv_forward_bf16(SENNIT_PARAMS(ConvParams) p) {
  conv_forward<Pieces<kBFloat16>>(p);
}
SENNIT_KERNEL(kConvThreads, kConvForwardBlocks) layer_conv_forward_fp16(SENNIT_PARAMS(ConvParams) p) {
  conv_forward<Pieces<kFloat16>>(p);
}
SENNIT_KERNEL(kConvThreads, kConvSingleBlocks) layer_conv_forward_any(SENNIT_PARAMS(ConvParams) p) {
  conv_forward<Singles>(p);
}

SENNIT_KERNEL(kConvThreads, kConvBackwardBlocks) layer_conv_backward_bf16(SENNIT_PARAMS(ConvParams) p) {
  conv_backward<Pieces<kBFloat16>>(p);
}
SENNIT_KERNEL(kConvThreads, kConvBackwardBlocks) layer_conv_backward_fp16(SENNIT_PARAMS(ConvParams) p) {
  conv_backward<Pieces<kFloat16>>(p);
}
SENNIT_KERNEL(kConvThreads, kConvSingleBlocks) layer_conv_backward_any(SENNIT_PARAMS(ConvParams) p) {
  conv_backward<Singles>(p);
}

}  // namespace sennit::layer
