// The fused backward in bf16.
#include "attention/portable/fused.cuh"

using namespace sennit;
using namespace sennit::attention::portable;

SENNIT_KERNEL(kFusedThreads, 1) attend_fused_bf16(SENNIT_PARAMS(AttendBackwardParams) p) {
  FusedPass<kBFloat16>::run(p);
}
SENNIT_KERNEL(kRoundThreads, 4) attend_round_bf16(SENNIT_PARAMS(AttendBackwardParams) p) { round_dq<kBFloat16>(p); }
