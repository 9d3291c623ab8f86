// Heads of up to 512 numbers in fp16.
#include "attention/portable/backward.cuh"
#include "attention/portable/forward.cuh"

using namespace sennit;
using namespace sennit::attention::portable;

SENNIT_KERNEL(256, 1) attend_fp16_512(SENNIT_PARAMS(AttendParams) p) { forward<kFloat16, 512>(p); }
SENNIT_KERNEL(256, 1) attend_dq_fp16_512(SENNIT_PARAMS(AttendBackwardParams) p) { backward<kFloat16, 512, kDq>(p); }
SENNIT_KERNEL(256, 1) attend_dkv_fp16_512(SENNIT_PARAMS(AttendBackwardParams) p) {
  backward<kFloat16, 512, kDkAndDv>(p);
}
