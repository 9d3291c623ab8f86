// The norm and the rotation of queries and keys. A block makes the tables of one position, and a warp shapes a head.
#pragma once

#include "decoder/attention/params.cuh"
#include "decoder/common.cuh"
#include "primitives/trigonometry.cuh"

namespace sennit::decoder {

struct HeadTables {
  float cosines[kLargestHead];
  float sines[kLargestHead];  // with the sign that a feature's partner gets
  float factors[2][kLargestHead];
};
static_assert(sizeof(HeadTables) == kTableBytes);

// The angle is rounded to fp32, as in the models' training, and then loses its whole turns in fp64.
SENNIT_DEVICE void rotation(int position, float frequency, float& sine, float& cosine) {
  const double turns = static_cast<double>(static_cast<float>(position) * frequency) * 0.15915494309189535;
  sin_cos_pi(static_cast<float>(2.0 * (turns - static_cast<double>(static_cast<int64_t>(turns + 0.5)))), sine, cosine);
}

// A block barrier must follow.
SENNIT_DEVICE void fill_tables(HeadTables& tables, const Shaping& s, int position) {
  for (int i = threadIdx.x; i < s.size; i += blockDim.x) {
    tables.factors[0][i] = s.q_norm.offset + load_or_zero(s.q_norm.weight, i);
    tables.factors[1][i] = s.k_norm.offset + load_or_zero(s.k_norm.weight, i);
  }
  for (int pair = threadIdx.x; pair < s.pairs; pair += blockDim.x) {
    float sine, cosine;
    rotation(position, s.frequencies ? s.frequencies[pair] : s.banks[pair / kBankSize].at[pair % kBankSize], sine,
             cosine);
    tables.cosines[pair] = tables.cosines[pair + s.pairs] = cosine * s.magnitude;
    tables.sines[pair] = -sine * s.magnitude;
    tables.sines[pair + s.pairs] = sine * s.magnitude;
  }
}

// The head has at most Size features. `target` may be `source`.
template <int Size>
SENNIT_DEVICE void shape_head(void* target, const void* source, const HeadTables& tables, const Shaping& s, bool is_key,
                              int dtype) {
  const int lane = threadIdx.x % 32;
  const auto partner_of = [&](int i) { return i < s.pairs ? i + s.pairs : i - s.pairs; };
  float own[Size / 32], partners[Size / 32], squares = 0.0f;
#pragma unroll
  for (int j = 0; j < Size / 32; ++j) {
    const int i = lane + 32 * j;
    own[j] = i < s.size ? load_float(source, i, dtype) : 0.0f;
    partners[j] = i < 2 * s.pairs ? load_float(source, partner_of(i), dtype) : 0.0f;
    squares = fmaf(own[j], own[j], squares);
  }
  const NormWeight& norm = is_key ? s.k_norm : s.q_norm;
  const float scale = inverse_rms(sum_lanes<1, 32>(squares), s.size, norm.eps);
  const auto normed = [&](float x, int i) {
    return norm.weight.data ? rounded(x * scale * tables.factors[is_key][i], dtype) : x;
  };
  sync_warp();
#pragma unroll
  for (int j = 0; j < Size / 32; ++j) {
    const int i = lane + 32 * j;
    if (i >= s.size) continue;
    float x = normed(own[j], i);
    if (i < 2 * s.pairs) x = fmaf(normed(partners[j], partner_of(i)), tables.sines[i], x * tables.cosines[i]);
    store_float(target, i, dtype, x);
  }
}

}  // namespace sennit::decoder
