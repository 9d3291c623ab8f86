// Finds a sequence's slots in a cache. Whatever the indices hold, a place that these call valid is inside the cache.
#pragma once

#include "attention/cache/params.cuh"

namespace sennit::attention::cache {

struct Range {
  int first;
  int count;
};

struct Place {
  int entry;
  int slot;
};

SENNIT_DEVICE bool is_valid(const CacheSlots& c, int entry) {
  return static_cast<uint32_t>(entry) < static_cast<uint32_t>(c.entry_count);
}

SENNIT_DEVICE int given_count(const CacheSlots& c, int sequence) {
  return c.filled ? c.filled[sequence] : c.all_filled;
}

SENNIT_DEVICE int filled_slots(const CacheSlots& c, int sequence) {
  return min(max(given_count(c, sequence), 0), c.capacity);
}

// What stands for a sequence in place_of(): its entry, or its row of the block table.
SENNIT_DEVICE int home_of(const CacheSlots& c, int sequence) { return c.entries ? c.entries[sequence] : sequence; }

// A sequence with a negative row stores nothing and sees no key. So does an empty one whose first page is negative.
SENNIT_DEVICE bool is_padding(const CacheSlots& c, int sequence, int home) {
  if (!c.block_table) return home < 0;
  return c.added > 0 && given_count(c, sequence) == 0 && c.block_table[sequence * c.pages] < 0;
}

// The slots of a cache that hold a sequence's keys, the new ones included.
SENNIT_DEVICE Range cached_keys(const CacheSlots& c, int sequence, int home) {
  const int filled = filled_slots(c, sequence), end = filled + min(c.added, c.capacity - filled);
  const int first = c.leftpad ? min(max(c.leftpad[sequence], 0), end) : 0;
  return {first, (c.block_table ? !is_padding(c, sequence, home) : is_valid(c, home)) ? end - first : 0};
}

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
