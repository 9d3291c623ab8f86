// The backward in fp32, by the largest head size. Each dtype is a module, so a driver compiles only the one in use.
#include "attention/portable/backward.cuh"

using namespace sennit;
using namespace sennit::attention::portable;

SENNIT_KERNEL(128, 2) attend_dq_fp32_64(SENNIT_PARAMS(AttendBackwardParams) p) { backward<kFloat32, 64, kDq>(p); }
SENNIT_KERNEL(128, 2) attend_dq_fp32_128(SENNIT_PARAMS(AttendBackwardParams) p) { backward<kFloat32, 128, kDq>(p); }
SENNIT_KERNEL(128, 2) attend_dq_fp32_256(SENNIT_PARAMS(AttendBackwardParams) p) { backward<kFloat32, 256, kDq>(p); }

SENNIT_KERNEL(128, 2) attend_dkv_fp32_64(SENNIT_PARAMS(AttendBackwardParams) p) { backward<kFloat32, 64, kDkAndDv>(p); }
SENNIT_KERNEL(128, 2) attend_dkv_fp32_128(SENNIT_PARAMS(AttendBackwardParams) p) {
  backward<kFloat32, 128, kDkAndDv>(p);
}
SENNIT_KERNEL(128, 2) attend_dk_fp32_256(SENNIT_PARAMS(AttendBackwardParams) p) { backward<kFloat32, 256, kDk>(p); }
SENNIT_KERNEL(128, 2) attend_dv_fp32_256(SENNIT_PARAMS(AttendBackwardParams) p) { backward<kFloat32, 256, kDv>(p); }
