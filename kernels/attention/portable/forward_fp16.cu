// The forward in fp16, by the largest head size. Each dtype is a module, so a driver compiles only the one in use.
#include "attention/portable/forward.cuh"

using namespace sennit;
using namespace sennit::attention::portable;

SENNIT_KERNEL(128, 2) attend_fp16_64(SENNIT_PARAMS(AttendParams) p) { forward<kFloat16, 64>(p); }
SENNIT_KERNEL(128, 2) attend_fp16_128(SENNIT_PARAMS(AttendParams) p) { forward<kFloat16, 128>(p); }
SENNIT_KERNEL(128, 2) attend_fp16_256(SENNIT_PARAMS(AttendParams) p) { forward<kFloat16, 256>(p); }

SENNIT_KERNEL(32, 8) attend_decode_fp16_64(SENNIT_PARAMS(AttendParams) p) { decode<kFloat16, 64>(p); }
SENNIT_KERNEL(32, 8) attend_decode_fp16_128(SENNIT_PARAMS(AttendParams) p) { decode<kFloat16, 128>(p); }
SENNIT_KERNEL(32, 8) attend_decode_fp16_256(SENNIT_PARAMS(AttendParams) p) { decode<kFloat16, 256>(p); }
