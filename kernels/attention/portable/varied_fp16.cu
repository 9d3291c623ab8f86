// The passes with ALiBi and dropout in fp16, by the largest head size.
#include "attention/portable/backward.cuh"
#include "attention/portable/forward.cuh"

using namespace sennit;
using namespace sennit::attention::portable;

SENNIT_KERNEL(128, 2) attend_varied_fp16_64(SENNIT_PARAMS(AttendParams) p) { forward<kFloat16, 64, true>(p); }
SENNIT_KERNEL(128, 2) attend_dq_varied_fp16_64(SENNIT_PARAMS(AttendBackwardParams) p) {
  backward<kFloat16, 64, kDq, true>(p);
}
SENNIT_KERNEL(128, 2) attend_dkv_varied_fp16_64(SENNIT_PARAMS(AttendBackwardParams) p) {
  backward<kFloat16, 64, kDkAndDv, true>(p);
}

SENNIT_KERNEL(128, 2) attend_varied_fp16_128(SENNIT_PARAMS(AttendParams) p) { forward<kFloat16, 128, true>(p); }
SENNIT_KERNEL(128, 2) attend_dq_varied_fp16_128(SENNIT_PARAMS(AttendBackwardParams) p) {
  backward<kFloat16, 128, kDq, true>(p);
}
SENNIT_KERNEL(128, 2) attend_dkv_varied_fp16_128(SENNIT_PARAMS(AttendBackwardParams) p) {
  backward<kFloat16, 128, kDkAndDv, true>(p);
}

SENNIT_KERNEL(128, 2) attend_varied_fp16_256(SENNIT_PARAMS(AttendParams) p) { forward<kFloat16, 256, true>(p); }
SENNIT_KERNEL(128, 2) attend_dq_varied_fp16_256(SENNIT_PARAMS(AttendBackwardParams) p) {
  backward<kFloat16, 256, kDq, true>(p);
}
SENNIT_KERNEL(128, 2) attend_dk_varied_fp16_256(SENNIT_PARAMS(AttendBackwardParams) p) {
  backward<kFloat16, 256, kDk, true>(p);
}
SENNIT_KERNEL(128, 2) attend_dv_varied_fp16_256(SENNIT_PARAMS(AttendBackwardParams) p) {
  backward<kFloat16, 256, kDv, true>(p);
}

SENNIT_KERNEL(256, 1) attend_varied_fp16_512(SENNIT_PARAMS(AttendParams) p) { forward<kFloat16, 512, true>(p); }
SENNIT_KERNEL(256, 1) attend_dq_varied_fp16_512(SENNIT_PARAMS(AttendBackwardParams) p) {
  backward<kFloat16, 512, kDq, true>(p);
}
SENNIT_KERNEL(256, 1) attend_dkv_varied_fp16_512(SENNIT_PARAMS(AttendBackwardParams) p) {
  backward<kFloat16, 512, kDkAndDv, true>(p);
}

SENNIT_KERNEL(32, 8) attend_decode_varied_fp16_64(SENNIT_PARAMS(AttendParams) p) { decode<kFloat16, 64, true>(p); }
SENNIT_KERNEL(32, 8) attend_decode_varied_fp16_128(SENNIT_PARAMS(AttendParams) p) { decode<kFloat16, 128, true>(p); }
SENNIT_KERNEL(32, 8) attend_decode_varied_fp16_256(SENNIT_PARAMS(AttendParams) p) { decode<kFloat16, 256, true>(p); }
