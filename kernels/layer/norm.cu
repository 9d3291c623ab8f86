// The RMS norm, for each way of moving channels.
#include "layer/norm.cuh"
#include "layer/norm_stream.cuh"

namespace sennit::layer {

SENNIT_KERNEL(kTeamThreads, 1) layer_norm_forward_bf16(SENNIT_PARAMS(NormParams) p) {
  norm_pieces<kBFloat16, false>(p);
}
SENNIT_KERNEL(kTeamThreads, 1) layer_norm_forward_fp16(SENNIT_PARAMS(NormParams) p) { norm_pieces<kFloat16, false>(p); }
SENNIT_KERNEL(kTeamThreads, 2) layer_norm_forward_any(SENNIT_PARAMS(NormParams) p) { norm_singles<false>(p); }

SENNIT_KERNEL(kTeamThreads, 1) layer_norm_backward_bf16(SENNIT_PARAMS(NormParams) p) {
  norm_pieces_backward<kBFloat16>(p);
}
SENNIT_KERNEL(kTeamThreads, 1) layer_norm_backward_fp16(SENNIT_PARAMS(NormParams) p) {
  norm_pieces_backward<kFloat16>(p);
}
SENNIT_KERNEL(kTeamThreads, 2) layer_norm_backward_any(SENNIT_PARAMS(NormParams) p) { norm_singles<true>(p); }

SENNIT_KERNEL(kTeamThreads, 1) layer_norm_forward_stream(SENNIT_PARAMS(NormParams) p) { norm_stream<false>(p); }
SENNIT_KERNEL(kTeamThreads, 1) layer_norm_backward_stream(SENNIT_PARAMS(NormParams) p) {
  p.bias.data ? norm_stream<true>(p) : norm_stream<true, false>(p);
}

}  // namespace sennit::layer
