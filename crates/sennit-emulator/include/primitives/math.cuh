// Host twin of kernels/primitives/math.cuh.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

float fast_exp2(float x);
float fast_reciprocal(float x);
float fast_rsqrt(float x);
float fast_log2(float x);
float fast_tanh(float x);

SENNIT_DEVICE uint32_t float_bits(float x) { return __builtin_bit_cast(uint32_t, x); }
SENNIT_DEVICE float bits_float(uint32_t x) { return __builtin_bit_cast(float, x); }

uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector);

uint32_t pack_bf16(float low, float high);
SENNIT_DEVICE float low_bf16(uint32_t pair) { return bits_float(pair << 16); }
SENNIT_DEVICE float high_bf16(uint32_t pair) { return bits_float(pair & 0xffff0000u); }

uint32_t fma_bf16(uint32_t a, uint32_t b, uint32_t c);
SENNIT_DEVICE uint32_t multiply_bf16(uint32_t a, uint32_t b) { return fma_bf16(a, b, 0x80008000u); }

uint16_t float_to_fp16(float x);
float fp16_to_float(uint16_t bits);

uint32_t pack_fp16(float low, float high);
SENNIT_DEVICE float low_fp16(uint32_t pair) { return fp16_to_float(static_cast<uint16_t>(pair)); }
SENNIT_DEVICE float high_fp16(uint32_t pair) { return fp16_to_float(static_cast<uint16_t>(pair >> 16)); }

}  // namespace sennit
