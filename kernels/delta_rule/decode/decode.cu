// The token-by-token kernels that store only a sequence's last state, and check their own indices.
#include "delta_rule/decode/decode.cuh"

using namespace sennit;
using namespace sennit::delta_rule;
using namespace sennit::delta_rule::decode;

SENNIT_KERNEL(128, 7) decode_vk_one(SENNIT_PARAMS(DecodeParams) p) {
  Decode<128, AlongKeys, Tuned<kFloat32, true>>(p).run();
}
SENNIT_KERNEL(128, 7) decode_kv_one(SENNIT_PARAMS(DecodeParams) p) {
  Decode<128, AlongValues, Tuned<kFloat32, true>>(p).run();
}
SENNIT_KERNEL(128, 7) decode_vk_one_bf16(SENNIT_PARAMS(DecodeParams) p) {
  Decode<128, AlongKeys, Tuned<kBFloat16, true>>(p).run();
}
SENNIT_KERNEL(128, 7) decode_kv_one_bf16(SENNIT_PARAMS(DecodeParams) p) {
  Decode<128, AlongValues, Tuned<kBFloat16, true>>(p).run();
}
SENNIT_KERNEL(128, 6) decode_vk_fp32(SENNIT_PARAMS(DecodeParams) p) {
  Decode<128, AlongKeys, Tuned<kFloat32>>(p).run();
}
SENNIT_KERNEL(128, 6) decode_kv_fp32(SENNIT_PARAMS(DecodeParams) p) {
  Decode<128, AlongValues, Tuned<kFloat32>>(p).run();
}
SENNIT_KERNEL(128, 6) decode_vk_bf16(SENNIT_PARAMS(DecodeParams) p) {
  Decode<128, AlongKeys, Tuned<kBFloat16>>(p).run();
}
SENNIT_KERNEL(128, 6) decode_kv_bf16(SENNIT_PARAMS(DecodeParams) p) {
  Decode<128, AlongValues, Tuned<kBFloat16>>(p).run();
}

// The number in these names is the most keys that the kernel takes, and its threads.
SENNIT_KERNEL(128, 4) decode_vk_128(SENNIT_PARAMS(DecodeParams) p) { Decode<128, AlongKeys, General<true>>(p).run(); }
SENNIT_KERNEL(128, 4) decode_kv_128(SENNIT_PARAMS(DecodeParams) p) { Decode<128, AlongValues, General<true>>(p).run(); }
SENNIT_KERNEL(256, 2) decode_vk_256(SENNIT_PARAMS(DecodeParams) p) { Decode<256, AlongKeys, General<true>>(p).run(); }
SENNIT_KERNEL(256, 2) decode_kv_256(SENNIT_PARAMS(DecodeParams) p) { Decode<256, AlongValues, General<true>>(p).run(); }
SENNIT_KERNEL(256, 1) decode_strided_256(SENNIT_PARAMS(DecodeParams) p) {
  Decode<256, AlongValues, General<false>>(p).run();
}
