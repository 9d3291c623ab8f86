// The fused backward in fp16.
#include "attention/portable/fused.cuh"

using namespace sennit;
using namespace sennit::attention::portable;

SENNIT_KERNEL(kFusedThreads, 1) attend_fused_fp16(SENNIT_PARAMS(AttendBackwardParams) p) {
  FusedPass<kFloat16>::run(p);
}
SENNIT_KERNEL(kRoundThreads, 4) attend_round_fp16(SENNIT_PARAMS(AttendBackwardParams) p) { round_dq<kFloat16>(p); }
