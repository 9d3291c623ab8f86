// The forward in fp32, by the largest head size. Each dtype is a module, so a driver compiles only the one in use.
#include "attention/portable/forward.cuh"

using namespace sennit;
using namespace sennit::attention::portable;

SENNIT_KERNEL(128, 2) attend_fp32_64(SENNIT_PARAMS(AttendParams) p) { forward<kFloat32, 64>(p); }
SENNIT_KERNEL(128, 2) attend_fp32_128(SENNIT_PARAMS(AttendParams) p) { forward<kFloat32, 128>(p); }
SENNIT_KERNEL(128, 2) attend_fp32_256(SENNIT_PARAMS(AttendParams) p) { forward<kFloat32, 256>(p); }

SENNIT_KERNEL(32, 8) attend_decode_fp32_64(SENNIT_PARAMS(AttendParams) p) { decode<kFloat32, 64>(p); }
SENNIT_KERNEL(32, 8) attend_decode_fp32_128(SENNIT_PARAMS(AttendParams) p) { decode<kFloat32, 128>(p); }
SENNIT_KERNEL(32, 8) attend_decode_fp32_256(SENNIT_PARAMS(AttendParams) p) { decode<kFloat32, 256>(p); }
