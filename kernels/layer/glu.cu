// The activations and gates, for each way of moving channels.
#include "layer/glu.cuh"

namespace sennit::layer {

SENNIT_KERNEL(kGluThreads, 6) layer_glu_forward_bf16(SENNIT_PARAMS(GluParams) p) { glu_pieces<kBFloat16, false>(p); }
SENNIT_KERNEL(kGluThreads, 6) layer_glu_forward_fp16(SENNIT_PARAMS(GluParams) p) { glu_pieces<kFloat16, false>(p); }
SENNIT_KERNEL(kGluThreads, 2) layer_glu_forward_fp32(SENNIT_PARAMS(GluParams) p) { glu_pieces<kFloat32, false>(p); }
SENNIT_KERNEL(kGluThreads, 4) layer_glu_forward_any(SENNIT_PARAMS(GluParams) p) { glu_singles<false>(p); }

SENNIT_KERNEL(kGluThreads, 4) layer_glu_backward_bf16(SENNIT_PARAMS(GluParams) p) { glu_pieces<kBFloat16, true>(p); }
SENNIT_KERNEL(kGluThreads, 4) layer_glu_backward_fp16(SENNIT_PARAMS(GluParams) p) { glu_pieces<kFloat16, true>(p); }
SENNIT_KERNEL(kGluThreads, 2) layer_glu_backward_fp32(SENNIT_PARAMS(GluParams) p) { glu_pieces<kFloat32, true>(p); }
SENNIT_KERNEL(kGluThreads, 4) layer_glu_backward_any(SENNIT_PARAMS(GluParams) p) { glu_singles<true>(p); }

}  // namespace sennit::layer
