// Stores many new keys and values in the cache, a piece for each thread. A decode step stores its few by itself.
#include "attention/cache/append.cuh"
#include "attention/cache/judge.cuh"

namespace sennit::attention::cache {

// A block for each sequence. It runs first if sequences could share a row or a page, or if no portable forward follows.
SENNIT_KERNEL(2 * kJudgeThreads, 1) cache_judge(SENNIT_PARAMS(CacheSlots) p) {
  const bool is_refused = judge(p, blockIdx.x, p.added > 0, true);
  if (threadIdx.x == 0) p.verdicts[blockIdx.x] = is_refused;
}

SENNIT_KERNEL(kAppendThreads, 1) cache_append(SENNIT_PARAMS(CacheAppendParams) p) {
  const int64_t index = int64_t{blockIdx.x} * kAppendThreads + threadIdx.x, row = index / p.append.pieces;
  if (row >= p.rows) return;
  const int token = row / p.key_heads, added = p.slots.added, sequence = token / added;
  const int home = home_of(p.slots, sequence);
  if (p.slots.verdicts ? p.slots.verdicts[sequence] : bool(own_fault(p.slots, sequence, home))) return;
  append_piece(p.append, p.slots, sequence, row % p.key_heads, token % added, index % p.append.pieces);
}

}  // namespace sennit::attention::cache
