// Splits the queries from their gates, and gives queries and keys their norm and their rotation.
// Block (token, head) owns one head of either kind, and a thread one feature. It also reads the other of its pair.
#pragma once

#include "decoder/common.cuh"
#include "primitives/trigonometry.cuh"

namespace sennit::decoder {

// The angle is rounded to fp32, as in the models' training, and then loses its whole turns in fp64.
SENNIT_DEVICE void rotation(int position, float frequency, float& sine, float& cosine) {
  const double turns = static_cast<double>(static_cast<float>(position) * frequency) * 0.15915494309189535;
  sin_cos_pi(static_cast<float>(2.0 * (turns - static_cast<double>(static_cast<int64_t>(turns + 0.5)))), sine, cosine);
}

template <class Order>
SENNIT_DEVICE void rotate_heads(const RotaryParams& p) {
  Order::release();
  const int token = blockIdx.x, size = p.head_size, head = blockIdx.y;
  const bool is_query = head < p.heads, present = static_cast<int>(threadIdx.x) < size;
  const int own = present ? threadIdx.x : 0;
  const bool rotates = own < 2 * p.pairs, is_second = rotates && own >= p.pairs;
  const int other = !rotates ? own : is_second ? own - p.pairs : own + p.pairs;
  const int pair = rotates ? min(own, other) : 0;
  const float frequency = p.frequencies[pair / kBankSize].at[pair % kBankSize];
  const OffsetNorm& norm = is_query ? p.q_norm : p.k_norm;
  const float own_weight = 1.0f + load_or_zero(norm.weight, own),
              other_weight = 1.0f + load_or_zero(norm.weight, other);
  const int64_t row = is_query ? int64_t{token} * p.heads + head : int64_t{token} * p.key_heads + head - p.heads;
  const void* source = is_query ? p.q_full : p.k;
  const int64_t start = (is_query ? 2 : 1) * row * size;

  Order::wait();
  Element u, partner, gate;
  u.fetch(source, start + own, p.dtype);
  partner.fetch(source, start + other, p.dtype);
  gate.fetch(source, start + (is_query ? size : 0) + own, p.dtype);
  const int position = (p.past ? max(*p.past, 0) : p.known_past) + token;
  const float x = u.value(p.dtype);
  const float squares = sum_block<kHeadThreads>(present ? x * x : 0.0f, &shared_memory<float>());
  if (!present) return;

  const float scale = inverse_rms(squares, size, norm.eps);
  float result = rounded(x * scale * own_weight, p.dtype);
  if (rotates) {
    float sine, cosine;
    rotation(position, frequency, sine, cosine);
    sine *= p.magnitude, cosine *= p.magnitude;
    const float across = rounded(partner.value(p.dtype) * scale * other_weight, p.dtype);
    result = fmaf(across, is_second ? sine : -sine, result * cosine);
  }
  store_float(norm.out, row * size + own, p.dtype, result);
  if (!is_query) return;
  store_float(p.q_split, row * size + own, p.dtype, x);
  store_float(p.gate_split, row * size + own, p.dtype, gate.value(p.dtype));
}

}  // namespace sennit::decoder
