// Heads of up to 512 numbers in fp32.
#include "attention/portable/backward.cuh"
#include "attention/portable/forward.cuh"

using namespace sennit;
using namespace sennit::attention::portable;

SENNIT_KERNEL(128, 1) attend_fp32_512(SENNIT_PARAMS(AttendParams) p) { forward<kFloat32, 512>(p); }
SENNIT_KERNEL(128, 1) attend_dq_fp32_512(SENNIT_PARAMS(AttendBackwardParams) p) { backward<kFloat32, 512, kDq>(p); }
SENNIT_KERNEL(128, 1) attend_dkv_fp32_512(SENNIT_PARAMS(AttendBackwardParams) p) {
  backward<kFloat32, 512, kDkAndDv>(p);
}
