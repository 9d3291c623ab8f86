// Stores the new keys and values in the cache. Each thread moves 16 bytes.
#include "attention/cache/slots.cuh"

namespace sennit::attention::cache {

SENNIT_KERNEL(kAppendThreads, 1) cache_append(SENNIT_PARAMS(CacheAppendParams) p) {
  const CacheSlots& c = p.slots;
  const int64_t index = int64_t{blockIdx.x} * kAppendThreads + threadIdx.x;
  const int pieces = p.key_pieces + p.value_pieces;
  const int64_t row = index / pieces;
  if (row >= p.rows) return;
  const int token = row / p.key_heads, head = row % p.key_heads, sequence = token / c.added;
  const bool is_key = index % pieces < p.key_pieces;
  const int offset = 16 * (index % pieces - (is_key ? 0 : p.key_pieces));
  const int element_bytes = p.keys.dtype == kFloat32 ? 4 : 2;

  using Piece = Vector<uint16_t, 8>;
  const uint8_t* from =
      row_address(is_key ? p.new_keys : p.new_values, element_bytes, {sequence, token % c.added}, head);
  const Piece piece = *reinterpret_cast<const Piece*>(from + offset);

  const int home = home_of(c, sequence), slot = filled_slots(c, sequence) + token % c.added;
  if (slot >= c.capacity) return;
  const Place place = place_of(c, home, slot);
  if (!is_valid(c, place.entry)) return;
  uint8_t* to = const_cast<uint8_t*>(row_address(is_key ? p.keys : p.values, element_bytes, place, head)) + offset;
  if (c.aligned) {
    *reinterpret_cast<Piece*>(to) = piece;
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) reinterpret_cast<uint16_t*>(to)[i] = piece.at[i];
  }
}

}  // namespace sennit::attention::cache
