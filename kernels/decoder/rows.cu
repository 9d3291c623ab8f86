// The embedding and the choice of a token. A block owns a row.
#include "decoder/common.cuh"
#include "faults/checks.cuh"

namespace sennit::decoder {

// An id outside the table is a fault, and gives NaN.
SENNIT_KERNEL(kRowThreads, 1) decoder_embed(SENNIT_PARAMS(EmbedParams) p) {
  const int64_t id = p.ids[blockIdx.x], halves = p.columns * (element_bytes(p.dtype) / 2);
  const bool known = id >= 0 && id < p.vocabulary;
  const uint16_t* __restrict__ row = static_cast<const uint16_t*>(p.table) + (known ? id : 0) * halves;
  uint16_t* __restrict__ out = static_cast<uint16_t*>(p.out) + blockIdx.x * halves;
#pragma unroll 4
  for (int i = threadIdx.x; i < halves; i += kRowThreads) out[i] = known ? row[i] : 0x7fff;
  if (!known && threadIdx.x == 0) report(p.faults, {kOwnFaults, blockIdx.x, id, 0, p.vocabulary});
}

// A larger logit has a larger rank, NaN has the largest, and among equals the earlier index has.
SENNIT_DEVICE uint64_t rank_of(float logit, int index) {
  const uint32_t bits = float_bits(logit + 0.0f);
  const uint32_t order = logit != logit ? ~0u : bits >> 31 ? ~bits : bits | 0x80000000u;
  return uint64_t{order} << 32 | ~static_cast<uint32_t>(index);
}

SENNIT_DEVICE int index_of(uint64_t rank) { return static_cast<int32_t>(~rank); }

// The orders of finite logits lie between those of the two infinities.
SENNIT_DEVICE bool is_finite(uint64_t rank) { return rank >> 32 > 0x007fffffu && rank >> 32 < 0xff800000u; }

SENNIT_DEVICE uint64_t best_in_warp(uint64_t rank) {
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) rank = max(rank, shuffle_xor(rank, bit));
  return rank;
}

// A thread first finds the best of its runs, and then the best logit in that.
SENNIT_KERNEL(kGreedyThreads, 1) decoder_greedy(SENNIT_PARAMS(GreedyParams) p) {
  constexpr int kBatch = 4, kStep = kGreedyThreads * kRun;
  const int in_runs = p.aligned ? p.count / kRun * kRun : 0;
  uint64_t best = 0;
  float logits[kRun];
  for (int first = threadIdx.x * kRun; first < in_runs; first += kBatch * kStep) {
    Run<kRun> runs[kBatch];
#pragma unroll
    for (int r = 0; r < kBatch; ++r) runs[r].fetch(p.logits, min(first + r * kStep, in_runs - kRun), p.dtype);
#pragma unroll
    for (int r = 0; r < kBatch; ++r) {
      runs[r].unpack(logits, p.dtype);
      float largest = logits[0], total = 0.0f;
#pragma unroll
      for (const float logit : logits) largest = fmaxf(largest, logit), total += fabsf(logit);
      best = max(best, rank_of(total != total ? total : largest, min(first + r * kStep, in_runs - kRun)));
    }
  }
  if (best != 0) {
    const int first = index_of(best);
    load_run(logits, p.logits, first, p.dtype);
    best = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) best = max(best, rank_of(logits[i], first + i));
  }
  for (int i = in_runs + threadIdx.x; i < p.count; i += kGreedyThreads) {
    best = max(best, rank_of(load_float(p.logits, i, p.dtype), i));
  }
  uint64_t* shares = &shared_memory<uint64_t>();
  best = best_in_warp(best);
  if (threadIdx.x % 32 == 0) shares[threadIdx.x / 32] = best;
  sync_block();
  best = best_in_warp(shares[threadIdx.x % 32]);
  if (threadIdx.x != 0) return;
  *p.token = p.only_finite && !is_finite(best) ? -1 : index_of(best);
  if (p.position) ++*p.position;
}

}  // namespace sennit::decoder
