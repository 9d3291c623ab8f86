// Special functions, which are exact here and approximate on a GPU, and conversions, which match it bit for bit.
#include <cmath>

#include "primitives/math.cuh"

namespace sennit {
namespace {

constexpr uint16_t kNan = 0x7fff;

float flushed(float x) { return std::fabs(x) < 0x1p-126f ? std::copysign(0.0f, x) : x; }

uint32_t to_bf16(float x) {
  const uint32_t bits = float_bits(x);
  return std::isnan(x) ? kNan : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Rounds to an odd float first, so that rounding again gives what rounding once would.
uint32_t fused(double a, double b, double c) {
  const double product = a * b, sum = product + c, part = sum - product;
  const float near = sum;
  const double rest = (sum - near) + ((product - (sum - part)) + (c - part));
  const bool nudge = std::isfinite(near) && near != 0 && rest != 0 && float_bits(near) % 2 == 0;
  return to_bf16(nudge ? std::nextafter(near, rest > 0 ? INFINITY : -INFINITY) : near);
}

}  // namespace

float fast_exp2(float x) { return flushed(std::exp2(flushed(x))); }
float fast_reciprocal(float x) { return flushed(1 / flushed(x)); }
float fast_rsqrt(float x) { return 1 / std::sqrt(flushed(x)); }
float fast_log2(float x) { return std::log2(flushed(x)); }
float fast_tanh(float x) { return std::tanh(x); }

uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector) {
  const uint64_t bytes = uint64_t(b) << 32 | a;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= uint32_t(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

uint32_t pack_bf16(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }

uint32_t fma_bf16(uint32_t a, uint32_t b, uint32_t c) {
  return fused(low_bf16(a), low_bf16(b), low_bf16(c)) | fused(high_bf16(a), high_bf16(b), high_bf16(c)) << 16;
}

uint16_t float_to_fp16(float x) {
  if (std::isnan(x)) return kNan;
  const uint16_t sign = float_bits(x) >> 16 & 0x8000;
  if (std::fabs(x) >= 65520) return sign | 0x7c00;
  const int exponent = max(int(float_bits(x) >> 23 & 0xff) - 127, -14);
  return sign | (((exponent + 14) << 10) + int(std::rint(std::ldexp(std::fabs(x), 10 - exponent))));
}

float fp16_to_float(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  if (exponent == 31 && fraction) return bits_float(0x7fffffff);
  const float unit = bits_float((max(exponent, 1) - 25 + 127) << 23);
  const float size = exponent == 31 ? INFINITY : (fraction + (exponent ? 1024 : 0)) * unit;
  return bits >> 15 ? -size : size;
}

uint32_t pack_fp16(float low, float high) { return float_to_fp16(low) | uint32_t(float_to_fp16(high)) << 16; }

}  // namespace sennit
