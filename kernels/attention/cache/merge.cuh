// Joins the results of a forward whose keys were split: o is the mean of the parts, weighted by exp(lse).
//
// A warp owns 32 columns of one row, and each quarter of it takes every fourth part. It loads 32 parts at once, since
// after a decode this kernel's time is all latency. A part that saw no key has lse = +inf, and its o is not read.
#pragma once

#include "attention/cache/params.cuh"
#include "attention/portable/scores.cuh"
#include "faults/checks.cuh"

namespace sennit::attention::cache {

// It calls `await_parts` before it reads them.
template <class Wait>
SENNIT_DEVICE void merge(const CacheMergeParams& p, Wait await_parts) {
  using namespace portable;
  constexpr int kBatch = 8;
  const uint32_t warp = blockIdx.x * (kMergeThreads / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
  const uint32_t slabs = (p.value_size + kMergeColumns - 1) / kMergeColumns, row = warp / slabs;
  if (row >= p.rows) return;
  const int column = warp % slabs * kMergeColumns + lane % 8 * 4;
  const uint32_t token = row / p.heads,
                 lse_index = afresh((token / p.queries * p.heads + row % p.heads) * p.queries + token % p.queries);

  const int32_t* refusal = p.refusals + token / p.queries;
  await_parts();
  const bool is_refused = *refusal;

  float top = kLowest, total = 0.0f, sum[4] = {};
  auto raise = [&](float higher) {
    const float factor = fast_exp(top - higher);
    top = higher;
    total *= factor;
#pragma unroll
    for (int i = 0; i < 4; ++i) sum[i] *= factor;
  };
  for (int first = lane / 8; first < p.splits; first += 4 * kBatch) {
    float lse[kBatch], part[kBatch][4] = {};
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      lse[b] = first + 4 * b < p.splits ? p.parts_lse[(first + 4 * b) * p.rows + lse_index] : kInfinity;
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const float* from = p.parts + ((first + 4 * b) * p.rows + row) * p.value_size + column;
      if (lse[b] != kInfinity && column < p.value_size) read_floats(part[b], from);
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (lse[b] == kInfinity) continue;
      raise(fmaxf(top, lse[b]));
      const float weight = fast_exp(lse[b] - top);
      total += weight;
#pragma unroll
      for (int i = 0; i < 4; ++i) sum[i] = fmaf(weight, part[b][i], sum[i]);
    }
  }
  const float of_half = fmaxf(top, shuffle_xor(top, 8));
  raise(fmaxf(of_half, shuffle_xor(of_half, 16)));
  total = sum_lanes<8, 32>(is_refused ? kNaN : total);
#pragma unroll
  for (int i = 0; i < 4; ++i) sum[i] = sum_lanes<8, 32>(sum[i]) * inverse_or_zero(total);

  if (lane >= 8 || column >= p.value_size) return;
  store_run(p.o.data, int64_t{row} * p.value_size + column, p.o.dtype, sum);
  if (p.lse && column == 0) p.lse[lse_index] = total == 0.0f ? kInfinity : fmaf(fast_log2(total), kLn2, top);
}

}  // namespace sennit::attention::cache
