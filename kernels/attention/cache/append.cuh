// Stores new keys and values in the cache, 16 bytes at a time.
#pragma once

#include "attention/cache/slots.cuh"

namespace sennit::attention::cache {

// A token's pieces count through its key and then its value.
SENNIT_DEVICE void append_piece(const CacheAppend& a, const CacheSlots& c, int sequence, int head, int token,
                                int piece) {
  const bool is_key = piece < a.key_pieces;
  const int offset = 16 * (is_key ? piece : piece - a.key_pieces), element_bytes = a.keys.dtype == kFloat32 ? 4 : 2;
  using Halves = Vector<uint16_t, 8>;
  const uint8_t* from = row_address(is_key ? a.new_keys : a.new_values, element_bytes, {sequence, token}, head);
  const Halves halves = *reinterpret_cast<const Halves*>(from + offset);

  const int home = home_of(c, sequence), slot = filled_slots(c, sequence) + token;
  if (slot >= c.capacity || is_padding(c, sequence, home)) return;
  const Place place = place_of(c, home, slot);
  if (!is_valid(c, place.entry)) return;
  uint8_t* to = const_cast<uint8_t*>(row_address(is_key ? a.keys : a.values, element_bytes, place, head)) + offset;
  if (c.aligned) {
    *reinterpret_cast<Halves*>(to) = halves;
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) reinterpret_cast<uint16_t*>(to)[i] = halves.at[i];
  }
}

}  // namespace sennit::attention::cache
