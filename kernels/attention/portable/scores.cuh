// The arithmetic between the products.
#pragma once

#include "attention/portable/matrix.cuh"
#include "attention/weights.cuh"

namespace sennit::attention::portable {

constexpr float kInfinity = __builtin_huge_valf();
constexpr float kLowest = -3.4e38f;  // the maximum of no scores: unlike -inf, it can be subtracted from -inf
constexpr float kLn2 = 0.693147181f;

SENNIT_DEVICE float inverse_or_zero(float x) { return x == 0.0f ? 0.0f : fast_reciprocal(x); }

// The hardware's is enough for 16-bit inputs. Near 0 the exponential would cancel, so a Pade form takes over.
template <int Dtype>
SENNIT_DEVICE float tanh_for(float x) {
  if constexpr (Dtype != kFloat32) return fast_tanh(x);
  const bool near = fabsf(x) < 0.75f;
  const float y = x * x, tail = fast_exp2(fabsf(x) * (-2.0f * kLog2E));
  const float above = near ? x * fmaf(y + 105.0f, y, 945.0f) : x < 0.0f ? tail - 1.0f : 1.0f - tail;
  return above * fast_reciprocal(near ? fmaf(fmaf(15.0f, y, 420.0f), y, 945.0f) : 1.0f + tail);
}

// Turns q.k into what `outer` multiplies.
template <class T>
SENNIT_DEVICE void shape_scores(typename T::Scores& scores, const PortableAttention& in) {
  if (in.shaping == kShapePlain) return;
  for_elements(scores, [&](float& x, int, int, int) { x *= in.inner; });
  if (in.shaping == kShapeCapped) for_elements(scores, [](float& x, int, int, int) { x = tanh_for<T::kDtype>(x); });
}

}  // namespace sennit::attention::portable
