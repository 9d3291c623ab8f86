// The backward in fp16, by the largest head size. Each dtype is a module, so a driver compiles only the one in use.
#include "attention/portable/backward.cuh"

using namespace sennit;
using namespace sennit::attention::portable;

SENNIT_KERNEL(128, 2) attend_dq_fp16_64(SENNIT_PARAMS(AttendBackwardParams) p) { backward<kFloat16, 64, kDq>(p); }
SENNIT_KERNEL(128, 2) attend_dq_fp16_128(SENNIT_PARAMS(AttendBackwardParams) p) { backward<kFloat16, 128, kDq>(p); }
SENNIT_KERNEL(128, 2) attend_dq_fp16_256(SENNIT_PARAMS(AttendBackwardParams) p) { backward<kFloat16, 256, kDq>(p); }

SENNIT_KERNEL(128, 2) attend_dkv_fp16_64(SENNIT_PARAMS(AttendBackwardParams) p) { backward<kFloat16, 64, kDkAndDv>(p); }
SENNIT_KERNEL(128, 2) attend_dkv_fp16_128(SENNIT_PARAMS(AttendBackwardParams) p) {
  backward<kFloat16, 128, kDkAndDv>(p);
}
SENNIT_KERNEL(128, 2) attend_dk_fp16_256(SENNIT_PARAMS(AttendBackwardParams) p) { backward<kFloat16, 256, kDk>(p); }
SENNIT_KERNEL(128, 2) attend_dv_fp16_256(SENNIT_PARAMS(AttendBackwardParams) p) { backward<kFloat16, 256, kDv>(p); }
