// Finds a sequence's slots in a cache. Whatever the indices hold, a place that these call valid is inside the cache.
#pragma once

#include "attention/cache/params.cuh"

namespace sennit::attention::cache {

struct Place {
  int entry;
  int slot;
};

SENNIT_DEVICE bool is_valid(const CacheSlots& c, int entry) {
  return static_cast<uint32_t>(entry) < static_cast<uint32_t>(c.entry_count);
}

SENNIT_DEVICE int filled_slots(const CacheSlots& c, int sequence) {
  return c.filled ? min(max(c.filled[sequence], 0), c.capacity) : c.all_filled;
}

// What stands for a sequence in place_of(): its entry, or its row of the block table.
SENNIT_DEVICE int home_of(const CacheSlots& c, int sequence) { return c.entries ? c.entries[sequence] : sequence; }

// For a slot below the capacity.
SENNIT_DEVICE Place place_of(const CacheSlots& c, int home, int slot) {
  if (!c.block_table) return {home, slot};
  const int page = static_cast<uint32_t>(slot) / static_cast<uint32_t>(c.page_size);
  return {c.block_table[home * c.pages + page], slot - page * c.page_size};
}

SENNIT_DEVICE const uint8_t* row_address(const TokenRows& rows, int element_bytes, Place place, int head) {
  const int64_t index = place.entry * rows.batch_stride + place.slot * rows.token_stride + head * rows.head_stride;
  return static_cast<const uint8_t*>(rows.data) + index * element_bytes;
}

}  // namespace sennit::attention::cache
