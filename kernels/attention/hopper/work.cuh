// Cuts a pass into items, and orders them. An item is one tile of kept rows of one head.
//
// Tiles are counted from a sequence's end, so the partial one starts below row 0. The copy engine brings zeros for
// those rows, and never reads a neighbour. Only a forward's keys count from the first, so that a row's arithmetic does
// not depend on the tokens after it.
#pragma once

#include "attention/cache/slots.cuh"
#include "attention/hopper/params.cuh"
#include "tiles/elements.cuh"

namespace sennit::attention::hopper {

enum Side { kQueries, kKeys };

// Kept rows are the rows of the scores, and walked rows are their columns. Row r sees columns r + low to r + high.
struct Work {
  int tiles;  // of columns, which lie below `end`; -1 if no work is left
  int end;
  int rising;  // whether they are walked towards `end`, and not away from it
  int first_row;
  int low, high;
  int kept_at, kept_head;
  int walked_at, walked_head;  // the first head of a group, if queries are walked
  int first_token;             // of the sequence, in a result
  int lse;                     // the first row's index in lse
  int padded;                  // the index of query 0 in [heads, padded queries]
  int launch_head;             // the kept head, among those of this launch
  int seen_begin, seen_end;    // the columns that some row sees
  int first_slot;              // of a forward's key 0, in the entry or the pages of `walked_at`
  float sink;                  // a forward's: -inf without one, and NaN if the sequence is refused
};

constexpr float kInfinity = __builtin_huge_valf();

SENNIT_DEVICE int tiles_of(int rows, int tile_rows) { return uint32_t(rows + tile_rows - 1) / tile_rows; }

SENNIT_DEVICE Sequence dense_sequence(const Batch& batch, int index) {
  const int slot = index * tiles_of(batch.queries, kSlotRows);
  return {index, batch.queries, index, batch.keys, slot, slot};
}

// Indices of a sequence's query 0.
SENNIT_DEVICE int padded_index(const Batch& batch, const Sequence& sequence, int head) {
  return head * batch.padded_queries + sequence.slot * kSlotRows + (-sequence.queries & (kSlotRows - 1));
}
SENNIT_DEVICE int lse_index(const Batch& batch, const Sequence& sequence, int head) {
  return head * batch.queries + sequence.query_at * (batch.table.entries ? 1 : batch.heads * batch.queries);
}

struct Order {
  uint32_t tile, head;
};

// Heads that share their walked rows go together, `bundle` at a time, so that those stay in the L2 cache. Each bundle
// starts with its longest tile. The last heads form one bundle of four items a block, so that the blocks end together.
SENNIT_DEVICE Order order_of(uint32_t item, uint32_t tiles, uint32_t heads, uint32_t bundle) {
  const uint32_t last = min(heads, tiles_of(4 * gridDim.x, tiles * bundle) * bundle);
  const uint32_t first = min(item / (tiles * bundle) * bundle, heads - last);
  const uint32_t width = first == heads - last ? last : bundle, rest = item - first * tiles;
  return {rest / width, first + rest % width};
}

// A group's queries are too many for the L2 cache, so blocks that keep keys share them only by walking in step. Under
// a causal mask a block takes a long tile and walks down to the diagonal, and then a short one and walks up from it.
// All pairs take equally long, and at any time the blocks of a head are in one of two places.
SENNIT_DEVICE Order paired_order_of(uint32_t item, uint32_t tiles, bool second) {
  const uint32_t pairs = tiles_of(tiles, 2), tile = item % pairs;
  return {second ? tiles - 1 - tile : tile, item / pairs};
}

// Notes where the keys of a forward's sequence lie, and returns their number.
SENNIT_DEVICE int find_keys(Work& work, const cache::CacheSlots& slots, int sequence) {
  work.walked_at = cache::home_of(slots, sequence);
  const cache::Range keys = cache::cached_keys(slots, sequence, work.walked_at);
  work.first_slot = keys.first;
  return keys.count;
}

SENNIT_DEVICE float sink_of(const PassParams& p, int head, bool is_refused) {
  return is_refused ? __builtin_nanf("") : p.sinks.data ? load_float(p.sinks.data, head, p.sinks.dtype) : -kInfinity;
}

// Sets the window of rows that are queries.
SENNIT_DEVICE void set_window(Work& work, const PassParams& p, int queries, int keys) {
  work.low = keys - queries - min(p.left, keys);
  work.high = keys - queries + min(p.right, queries);
}

SENNIT_DEVICE void find_seen(Work& work, int rows, int columns) {
  work.seen_begin = max(max(work.first_row, 0) + work.low, 0);
  work.seen_end = min(max(work.first_row + rows + work.high, 0), columns);
}

// A forward's pipeline runs on from item to item, so rows that see no key take one masked tile.
template <int Step>
SENNIT_DEVICE void tile_from_first(Work& work) {
  if (work.seen_end <= work.seen_begin) work.seen_begin = work.seen_end = 0;
  work.end = max(tiles_of(work.seen_end, Step), 1) * Step;
  work.tiles = tiles_of(work.end - work.seen_begin, Step);
}

// Returns whether the ticket has a second tile, which is still to come.
template <bool Backward, Side Kept, int Rows, int Step>
SENNIT_DEVICE bool describe(Work& work, const PassParams& p, uint32_t item, bool second) {
  const Batch& batch = p.batch;
  const bool packed = batch.table.entries, paired = Kept == kKeys && p.paired;
  const uint32_t group = batch.group, heads = Kept == kQueries ? batch.heads : batch.key_heads;
  const int tokens = Kept == kQueries ? batch.queries : batch.keys;
  work.tiles = -1;
  if (item >= (packed ? heads * *batch.table.count : p.head_count * tiles_of(tokens, paired ? 2 * Rows : Rows))) {
    return false;
  }

  // The sequences of a dense batch are alike, so they count as more heads.
  Sequence sequence = packed ? batch.table.entries[item / heads] : dense_sequence(batch, 0);
  const int length = Kept == kQueries ? sequence.queries : sequence.keys, tiles = tiles_of(length, Rows);
  const Order order = paired ? paired_order_of(item, tiles, second)
                             : order_of(item - sequence.first_tile * heads, tiles, packed ? heads : p.head_count,
                                        Kept == kQueries ? group : 1);
  if (!packed) sequence = dense_sequence(batch, (p.first_head + order.head) / heads);

  const int head = (p.first_head + order.head) % heads;
  work.first_row = length - Rows * (Kept == kQueries ? order.tile + 1 : tiles - order.tile);
  work.kept_at = Kept == kQueries ? sequence.query_at : sequence.key_at;
  work.walked_at = Kept == kQueries ? sequence.key_at : sequence.query_at;
  work.kept_head = head;
  work.walked_head = Kept == kQueries ? head / group : head * group;
  work.launch_head = order.head;
  work.first_token = work.kept_at * (packed ? 1 : tokens);
  work.lse = lse_index(batch, sequence, head) + work.first_row;
  work.padded = padded_index(batch, sequence, Kept == kQueries ? head : work.walked_head);
  if constexpr (!Backward) {
    const cache::CacheSlots& slots = p.places.slots;
    const int index = packed ? sequence.slot - uint32_t(sequence.query_at) / kSlotRows : sequence.query_at;
    const bool has_slots = index < slots.sequences;
    work.walked_at = 0, work.first_slot = sequence.key_at;
    if (has_slots) sequence.keys = find_keys(work, slots, index);
    work.sink = sink_of(p, head, has_slots && slots.verdicts && slots.verdicts[index]);
  }

  set_window(work, p, sequence.queries, sequence.keys);
  if constexpr (Kept == kKeys) {
    const int low = work.low;
    work.low = -work.high, work.high = -low;
  }
  const int columns = Kept == kQueries ? sequence.keys : sequence.queries;
  find_seen(work, Rows, columns);
  if constexpr (Backward) {
    // Tiles of queries keep to the grid of the slots.
    work.end = work.seen_end + (Kept == kQueries ? 0 : uint32_t(columns - work.seen_end) % Step);
    work.tiles = work.seen_end > work.seen_begin ? tiles_of(work.end - work.seen_begin, Step) : 0;
  } else {
    tile_from_first<Step>(work);
  }
  // This holds without pairs too, so that the order of a sum does not depend on the size of the batch.
  work.rising = Kept == kKeys && p.right != kUnbounded && 2 * order.tile >= tiles;
  return paired && 2 * order.tile + 1 < tiles;
}

}  // namespace sennit::attention::hopper
