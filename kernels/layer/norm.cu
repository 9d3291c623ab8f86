// The RMS norm, for each way of moving channels.
#include "layer/norm.cuh"
#include "layer/norm_stream.cuh"

namespace sennit::layer {

SENNIT_KERNEL(kTeamThreads, 1) layer_norm_forward_bf16(SENNIT_PARAMS(NormParams) p) {
  norm_pieces<kBFloat16, false>(p);
}
SENNIT_KERNEL(kTeamThreads, 1) layer_norm_forward_fp16(SENNIT_PARAMS(NormParams) p) { norm_pieces<kFloat16, false>(p); }
SENNIT_KERNEL(kTeamThreads, 2) layer_norm_forward_any(SENNIT_PARAMS(NormParams) p) { norm_singles<false>(p); }

SENNIT_KERNEL(kTeamThreads, 2) layer_norm_forward_stream(SENNIT_PARAMS(NormParams) p) { norm_stream_forward<false>(p); }
SENNIT_KERNEL(kTeamThreads, 2) layer_norm_forward_stream_bf16(SENNIT_PARAMS(NormParams) p) {
  norm_stream_forward<true>(p);
}
SENNIT_KERNEL(kTeamThreads, 3) layer_norm_forward_lone_bf16(SENNIT_PARAMS(NormParams) p) {
  norm_stream_forward<true, false>(p);
}

SENNIT_KERNEL(kTeamThreads, 1) layer_norm_backward_inner_bf16(SENNIT_PARAMS(NormParams) p) {
  norm_pieces<kBFloat16, true, false, Gate::kInner>(p);
}
SENNIT_KERNEL(kTeamThreads, 1) layer_norm_backward_outer_bf16(SENNIT_PARAMS(NormParams) p) {
  norm_pieces<kBFloat16, true, false, Gate::kOuter>(p);
}
SENNIT_KERNEL(kTeamThreads, 1) layer_norm_backward_bf16(SENNIT_PARAMS(NormParams) p) {
  norm_pieces<kBFloat16, true, false>(p);
}
SENNIT_KERNEL(kTeamThreads, 1) layer_norm_backward_fp16(SENNIT_PARAMS(NormParams) p) {
  norm_pieces<kFloat16, true, false>(p);
}
SENNIT_KERNEL(kTeamThreads, 2) layer_norm_backward_any(SENNIT_PARAMS(NormParams) p) { norm_singles<true>(p); }
SENNIT_KERNEL(kTeamThreads, 1) layer_norm_backward_stream(SENNIT_PARAMS(NormParams) p) {
  norm_stream_backward<false, false>(p);
}
SENNIT_KERNEL(kTeamThreads, 1) layer_norm_backward_stream_bf16(SENNIT_PARAMS(NormParams) p) {
  norm_stream_backward<true, false>(p);
}

// A bias and its gradient spill registers. These are apart so that the usual backward, which has none, cannot.
SENNIT_KERNEL(kTeamThreads, 1) layer_norm_biased_bf16(SENNIT_PARAMS(NormParams) p) { norm_pieces<kBFloat16, true>(p); }
SENNIT_KERNEL(kTeamThreads, 1) layer_norm_biased_fp16(SENNIT_PARAMS(NormParams) p) { norm_pieces<kFloat16, true>(p); }
SENNIT_KERNEL(kTeamThreads, 1) layer_norm_biased_stream(SENNIT_PARAMS(NormParams) p) {
  norm_stream_backward<false, true>(p);
}

}  // namespace sennit::layer
