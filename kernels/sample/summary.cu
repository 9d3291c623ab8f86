// Reads the logits once, with as many blocks as fill the GPU, and sums up each segment.
#include "sample/row.cuh"

namespace sennit::sample {

SENNIT_KERNEL(kSummaryThreads, 4) sample_summary(SENNIT_PARAMS(SampleParams) p) {
  constexpr int kWarps = kSummaryThreads / 32;
  const int index = blockIdx.x / p.blocks_per_row, warp = blockIdx.x % p.blocks_per_row * kWarps + threadIdx.x / 32;
  const int64_t slot = integer(p.slots, index, index);
  if (slot < 0 || slot >= p.slot_count) return;
  const Row row(p, index, slot);

  const auto sum_up = [&](int segment, Scores& x) {
    Summary summary = {};
    float size = 0.0f;
#pragma unroll
    for (const float logit : x) size += fabsf(logit);
    // A ban must not hide NaN or infinity.
    const bool is_spoilt = size != size || largest_of(x) == kInfinity;
    if (p.log_probs) {
      summary.logit_top = number_of(largest_in_warp(order_of(largest_of(x))));
      summary.logit_mass = mass_in_warp(x, summary.logit_top, kLog2E);
    }
    row.to_scores(x, segment);
    const uint32_t own = is_spoilt ? ~0u : order_of(largest_of(x)), best = largest_in_warp(own);
    summary.top = number_of(best);
    if (row.temperature > 0.0f) summary.mass = mass_in_warp(x, summary.top, row.scale);
    const uint32_t holders = ballot(own == best);
    if ((holders & -holders) != 1u << threadIdx.x % 32) return;
#pragma unroll
    for (int i = kRun - 1; i >= 0; --i)
      summary.first = x[i] == summary.top ? Row::first_token(segment) + i : summary.first;
    p.summaries[int64_t{index} * p.segments + segment] = summary;
  };
  row.walk(warp, p.blocks_per_row * kWarps, [](int) { return true; }, sum_up);
}

}  // namespace sennit::sample
