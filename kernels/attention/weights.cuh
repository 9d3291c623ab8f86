// Keeps the softmax's weights finite for scores of any size.
//
// A weight is 2^(score * scale - shift), from one fused multiply-add. The shift is a rounded number and the product is
// not, so even the largest score's exponent is off by the shift's last bit. Beyond 2^31 that alone overflows.
#pragma once

#include "primitives/bound.cuh"
#include "tiles/activations.cuh"

namespace sennit::attention {

SENNIT_DEVICE bool is_huge(float shift) { return fabsf(shift) >= 0x1p26f; }

SENNIT_DEVICE float next_power_of_two(float x) { return bits_float((float_bits(x) + 0x7fffff) & 0x7f800000); }

// The forward's scale for a row with this shift. For a huge one it is the next power of two, whose products are exact.
// Two scores of that size are equal or 4 bits apart, so the change counts no more than their rounding.
SENNIT_DEVICE float scale_at(float shift, float scale) { return is_huge(shift) ? next_power_of_two(scale) : scale; }

// The shift of a row whose largest score is `top`. It never falls as that grows.
SENNIT_DEVICE float shift_for(float top, float scale) { return top * scale_at(top * scale, scale); }

// The log-sum-exp of a row whose weights add up to `sum`, which is not 0.
SENNIT_DEVICE float log_sum(float shift, float sum, float scale) {
  const float ratio = bits_float(float_bits(scale) - float_bits(next_power_of_two(scale)) + float_bits(1.0f));
  return fmaf(shift, is_huge(shift) ? ratio : 1.0f, fast_log2(sum)) * 0.693147181f;
}

// The backward's shift. From 2^19 on it is lowered by more than its error, so that the largest score reaches the bound
// of weight_of() and cannot vanish.
SENNIT_DEVICE float shift_of_lse(float lse) {
  const float shift = lse * kLog2E;
  return fminf(shift, fmaf(fabsf(shift), -0x1p-19f, shift) + 1.0f);
}

// The backward's weight times 2^Lift, for a shift that is lower by Lift. Its bound lies above what the rounding of an
// ordinary score gives, and is 1 to within the results' accuracy.
template <int Lift = 0, bool Precise = false>
SENNIT_DEVICE float weight_of(float score, float scale, float shift) {
  return at_most(fast_exp2(fmaf(score, scale, -shift)), (1 << Lift) * (1.0f + (Precise ? 0x1p-16f : 0x1p-12f)));
}

// Whether a row with this shift can reach that bound, unless it is Precise. An infinite shift marks an empty row.
SENNIT_DEVICE bool needs_bound(float shift) { return (fabsf(shift) >= 256.0f) & (shift < __builtin_huge_valf()); }

}  // namespace sennit::attention
