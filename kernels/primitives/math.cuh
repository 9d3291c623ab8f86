// Approximate special functions, and 16-bit floats held as their bits. A pair has its first value in the low half.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

#define SENNIT_APPROXIMATE(name, instruction)       \
  SENNIT_DEVICE float name(float x) {               \
    float y;                                        \
    asm(instruction " %0, %1;" : "=f"(y) : "f"(x)); \
    return y;                                       \
  }
SENNIT_APPROXIMATE(fast_exp2, "ex2.approx.ftz.f32")
SENNIT_APPROXIMATE(fast_reciprocal, "rcp.approx.ftz.f32")
SENNIT_APPROXIMATE(fast_rsqrt, "rsqrt.approx.ftz.f32")
SENNIT_APPROXIMATE(fast_log2, "lg2.approx.ftz.f32")
SENNIT_APPROXIMATE(fast_tanh, "tanh.approx.f32")  // to 11 bits, where the others give 22
#undef SENNIT_APPROXIMATE

// Kernels may also call fmaf, fminf, fmaxf, fabsf, and min and max on integers.

SENNIT_DEVICE uint32_t float_bits(float x) { return __float_as_uint(x); }
SENNIT_DEVICE float bits_float(uint32_t x) { return __uint_as_float(x); }

// Byte i of the result is the byte of (a, b) that nibble i of the selector names: 0 to 3 in a, 4 to 7 in b.
SENNIT_DEVICE uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector) { return __byte_perm(a, b, selector); }

SENNIT_DEVICE uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
SENNIT_DEVICE float low_bf16(uint32_t pair) { return bits_float(pair << 16); }
SENNIT_DEVICE float high_bf16(uint32_t pair) { return bits_float(pair & 0xffff0000u); }

// a * b + c on both halves, rounded once.
SENNIT_DEVICE uint32_t fma_bf16(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}
SENNIT_DEVICE uint32_t multiply_bf16(uint32_t a, uint32_t b) { return fma_bf16(a, b, 0x80008000u); }

SENNIT_DEVICE uint16_t float_to_fp16(float x) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
SENNIT_DEVICE float fp16_to_float(uint16_t bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

SENNIT_DEVICE uint32_t pack_fp16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
SENNIT_DEVICE float low_fp16(uint32_t pair) { return fp16_to_float(static_cast<uint16_t>(pair)); }
SENNIT_DEVICE float high_fp16(uint32_t pair) { return fp16_to_float(static_cast<uint16_t>(pair >> 16)); }

}  // namespace sennit
