// Heads of up to 512 numbers in bf16.
#include "attention/portable/backward.cuh"
#include "attention/portable/forward.cuh"

using namespace sennit;
using namespace sennit::attention::portable;

SENNIT_KERNEL(256, 1) attend_bf16_512(SENNIT_PARAMS(AttendParams) p) { forward<kBFloat16, 512>(p); }
SENNIT_KERNEL(256, 1) attend_dq_bf16_512(SENNIT_PARAMS(AttendBackwardParams) p) { backward<kBFloat16, 512, kDq>(p); }
SENNIT_KERNEL(256, 1) attend_dkv_bf16_512(SENNIT_PARAMS(AttendBackwardParams) p) {
  backward<kBFloat16, 512, kDkAndDv>(p);
}
