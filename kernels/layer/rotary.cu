// The rotary embedding, for each way of moving channels.
#include "layer/rotary.cuh"

namespace sennit::layer {

SENNIT_KERNEL(kTeamThreads, 1) layer_rotary_forward_bf16(SENNIT_PARAMS(RopeParams) p) {
  rotary_run<kBFloat16, false>(p);
}
SENNIT_KERNEL(kTeamThreads, 1) layer_rotary_forward_fp16(SENNIT_PARAMS(RopeParams) p) {
  rotary_run<kFloat16, false>(p);
}
// With the angles in bf16 too, a fifth block has registers.
SENNIT_KERNEL(kSpreadThreads, 5) layer_rotary_forward_all_bf16(SENNIT_PARAMS(RopeParams) p) {
  rotary_run<kBFloat16, false, kBFloat16>(p);
}
SENNIT_KERNEL(kTeamThreads, 1) layer_rotary_transposed_bf16(SENNIT_PARAMS(RopeParams) p) {
  rotary_run<kBFloat16, true>(p);
}
SENNIT_KERNEL(kTeamThreads, 1) layer_rotary_transposed_fp16(SENNIT_PARAMS(RopeParams) p) {
  rotary_run<kFloat16, true>(p);
}
SENNIT_KERNEL(kTeamThreads, 1) layer_rotary_forward_any(SENNIT_PARAMS(RopeParams) p) { rotary_singles<false>(p); }

SENNIT_KERNEL(kTeamThreads, 1) layer_rotary_backward_bf16(SENNIT_PARAMS(RopeParams) p) {
  rotary_normed_backward<kBFloat16>(p);
}
SENNIT_KERNEL(kTeamThreads, 1) layer_rotary_backward_fp16(SENNIT_PARAMS(RopeParams) p) {
  rotary_normed_backward<kFloat16>(p);
}
SENNIT_KERNEL(kTeamThreads, 1) layer_rotary_backward_any(SENNIT_PARAMS(RopeParams) p) { rotary_singles<true>(p); }

}  // namespace sennit::layer
