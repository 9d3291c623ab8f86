// The rotary embedding, for each way of moving channels.
#include "layer/rotary.cuh"

namespace sennit::layer {

SENNIT_KERNEL(kTeamThreads, 1) layer_rotary_forward_bf16(SENNIT_PARAMS(RopeParams) p) {
  rotary_pieces<kBFloat16, false>(p);
}
SENNIT_KERNEL(kTeamThreads, 1) layer_rotary_forward_fp16(SENNIT_PARAMS(RopeParams) p) {
  rotary_pieces<kFloat16, false>(p);
}
SENNIT_KERNEL(kTeamThreads, 1) layer_rotary_forward_any(SENNIT_PARAMS(RopeParams) p) { rotary_singles<false>(p); }

SENNIT_KERNEL(kTeamThreads, 1) layer_rotary_backward_bf16(SENNIT_PARAMS(RopeParams) p) {
  rotary_pieces<kBFloat16, true>(p);
}
SENNIT_KERNEL(kTeamThreads, 1) layer_rotary_backward_fp16(SENNIT_PARAMS(RopeParams) p) {
  rotary_pieces<kFloat16, true>(p);
}
SENNIT_KERNEL(kTeamThreads, 1) layer_rotary_backward_any(SENNIT_PARAMS(RopeParams) p) { rotary_singles<true>(p); }

}  // namespace sennit::layer
