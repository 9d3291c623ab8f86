// The forward in bf16, by the largest head size. Each dtype is a module, so a driver compiles only the one in use.
#include "attention/portable/forward.cuh"

using namespace sennit;
using namespace sennit::attention::portable;

SENNIT_KERNEL(128, 2) attend_bf16_64(SENNIT_PARAMS(AttendParams) p) { forward<kBFloat16, 64>(p); }
SENNIT_KERNEL(128, 2) attend_bf16_128(SENNIT_PARAMS(AttendParams) p) { forward<kBFloat16, 128>(p); }
SENNIT_KERNEL(128, 2) attend_bf16_256(SENNIT_PARAMS(AttendParams) p) { forward<kBFloat16, 256>(p); }

SENNIT_KERNEL(32, 8) attend_decode_bf16_64(SENNIT_PARAMS(AttendParams) p) { decode<kBFloat16, 64>(p); }
SENNIT_KERNEL(32, 8) attend_decode_bf16_128(SENNIT_PARAMS(AttendParams) p) { decode<kBFloat16, 128>(p); }
SENNIT_KERNEL(32, 8) attend_decode_bf16_256(SENNIT_PARAMS(AttendParams) p) { decode<kBFloat16, 256>(p); }
