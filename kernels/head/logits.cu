// The statistics and gradients of rows of logits, for each size of element.
#include "head/logits.cuh"

namespace sennit::head {

SENNIT_KERNEL(kLogitThreads, 1) head_logits_bf16(SENNIT_PARAMS(LogitParams) p) { logit_row<kBFloat16>(p); }
SENNIT_KERNEL(kLogitThreads, 1) head_logits_fp16(SENNIT_PARAMS(LogitParams) p) { logit_row<kFloat16>(p); }
SENNIT_KERNEL(kLogitThreads, 1) head_logits_wide(SENNIT_PARAMS(LogitParams) p) { logit_row<kFloat32>(p); }

}  // namespace sennit::head
