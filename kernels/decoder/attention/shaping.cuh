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

SENNIT_DEVICE float frequency_of(const Shaping& s, int pair) {
  return s.frequencies ? s.frequencies[pair] : s.banks[pair / kBankSize].at[pair % kBankSize];
}

// As a patched model finds them in batch-invariant mode.
SENNIT_DEVICE void exact_rotation(const Shaping& s, int position, int pair, float& sine, float& cosine) {
  exact_sin_cos(static_cast<float>(position) * frequency_of(s, pair), sine, cosine);
  sine = rounded(sine * s.magnitude, s.dtype), cosine = rounded(cosine * s.magnitude, s.dtype);
}

// A block barrier must follow.
SENNIT_DEVICE void fill_tables(HeadTables& tables, const Shaping& s, int position) {
  for (int i = threadIdx.x; i < s.size; i += blockDim.x) {
    tables.factors[0][i] = s.q_norm.offset + load_or_zero(s.q_norm.weight, i);
    tables.factors[1][i] = s.k_norm.offset + load_or_zero(s.k_norm.weight, i);
  }
  for (int pair = threadIdx.x; pair < s.pairs; pair += blockDim.x) {
    float sine, cosine;
    rotation(position, frequency_of(s, pair), sine, cosine);
    tables.cosines[pair] = tables.cosines[pair + s.pairs] = cosine * s.magnitude;
    tables.sines[pair] = -sine * s.magnitude;
    tables.sines[pair + s.pairs] = sine * s.magnitude;
  }
}

// Lane l has features 8 l to 8 l + 7 in x, or zeros past the head's end. They meet their partners in `row`, which is
// the warp's own in shared memory, and has room for a head.
SENNIT_DEVICE void shape_head(float (&x)[kRun], void* row, const HeadTables& tables, const Shaping& s, bool is_key,
                              int dtype) {
  const int first = threadIdx.x % 32 * kRun;
  const NormWeight& norm = is_key ? s.k_norm : s.q_norm;
  if (norm.weight.data) {
    float factors[kRun];
    read_floats(factors, tables.factors[is_key] + first);
    const float scale = inverse_rms(sum_lanes<1, 32>(dot(x, x)), s.size, norm.eps);
#pragma unroll
    for (int i = 0; i < kRun; ++i) x[i] = first < s.size ? rounded(x[i] * scale * factors[i], dtype) : 0.0f;
  }
  const bool turns = first < 2 * s.pairs;
  if (turns) store_run(row, first, dtype, x);
  sync_warp();
  if (turns) {
    float partners[kRun], cosines[kRun], sines[kRun];
    read_floats(cosines, tables.cosines + first);
    read_floats(sines, tables.sines + first);
    if (s.pairs % kRun == 0) {
      load_run(partners, row, first < s.pairs ? first + s.pairs : first - s.pairs, dtype);
#pragma unroll
      for (int i = 0; i < kRun; ++i) x[i] = fmaf(partners[i], sines[i], x[i] * cosines[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const int own = first + i, partner = own < s.pairs ? own + s.pairs : own - s.pairs;
        if (own < 2 * s.pairs) x[i] = fmaf(load_float(row, partner, dtype), sines[i], x[i] * cosines[i]);
      }
    }
  }
  sync_warp();
}

}  // namespace sennit::decoder
