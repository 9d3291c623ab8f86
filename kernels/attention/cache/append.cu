// Stores many new keys and values in the cache, a piece for each thread. A decode step stores its few by itself.
#include "attention/cache/append.cuh"

namespace sennit::attention::cache {

SENNIT_KERNEL(kAppendThreads, 1) cache_append(SENNIT_PARAMS(CacheAppendParams) p) {
  const int64_t index = int64_t{blockIdx.x} * kAppendThreads + threadIdx.x, row = index / p.append.pieces;
  if (row >= p.rows) return;
  const int token = row / p.key_heads, added = p.slots.added;
  append_piece(p.append, p.slots, token / added, row % p.key_heads, token % added, index % p.append.pieces);
}

}  // namespace sennit::attention::cache
