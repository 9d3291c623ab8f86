// The backward in bf16, by the largest head size. Each dtype is a module, so a driver compiles only the one in use.
#include "attention/portable/backward.cuh"

using namespace sennit;
using namespace sennit::attention::portable;

SENNIT_KERNEL(128, 2) attend_dq_bf16_64(SENNIT_PARAMS(AttendBackwardParams) p) { backward<kBFloat16, 64, kDq>(p); }
SENNIT_KERNEL(128, 2) attend_dq_bf16_128(SENNIT_PARAMS(AttendBackwardParams) p) { backward<kBFloat16, 128, kDq>(p); }
SENNIT_KERNEL(128, 2) attend_dq_bf16_256(SENNIT_PARAMS(AttendBackwardParams) p) { backward<kBFloat16, 256, kDq>(p); }

SENNIT_KERNEL(128, 2) attend_dkv_bf16_64(SENNIT_PARAMS(AttendBackwardParams) p) {
  backward<kBFloat16, 64, kDkAndDv>(p);
}
SENNIT_KERNEL(128, 2) attend_dkv_bf16_128(SENNIT_PARAMS(AttendBackwardParams) p) {
  backward<kBFloat16, 128, kDkAndDv>(p);
}
SENNIT_KERNEL(128, 2) attend_dk_bf16_256(SENNIT_PARAMS(AttendBackwardParams) p) { backward<kBFloat16, 256, kDk>(p); }
SENNIT_KERNEL(128, 2) attend_dv_bf16_256(SENNIT_PARAMS(AttendBackwardParams) p) { backward<kBFloat16, 256, kDv>(p); }
