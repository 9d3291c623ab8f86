// Cuts a pass into items, and orders them. An item is one tile of kept rows of one head.
//
// Tiles are counted from a sequence's end, so the partial one starts below row 0. The copy engine brings zeros for
// those rows, and never reads a neighbour.
#pragma once

#include "attention/hopper/params.cuh"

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
  int result;                  // the first row's index in [tokens, heads]
  int lse;                     // and in lse
  int padded;                  // the index of query 0 in [heads, padded queries]
};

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

// Returns whether the ticket has a second tile, which is still to come.
template <Side Kept, int Rows, int Step>
SENNIT_DEVICE bool describe(Work& work, const PassParams& p, uint32_t item, bool second) {
  const Batch& batch = p.batch;
  const bool packed = batch.table.entries, paired = Kept == kKeys && p.paired;
  const uint32_t group = batch.group, heads = Kept == kQueries ? batch.heads : batch.key_heads;
  const int tokens = Kept == kQueries ? batch.queries : batch.keys;
  work.tiles = -1;
  if (item >= heads * (packed ? *batch.table.count : batch.sequences * tiles_of(tokens, paired ? 2 * Rows : Rows))) {
    return false;
  }

  // The sequences of a dense batch are alike, so they count as more heads.
  Sequence sequence = packed ? batch.table.entries[item / heads] : dense_sequence(batch, 0);
  const int length = Kept == kQueries ? sequence.queries : sequence.keys, tiles = tiles_of(length, Rows);
  const Order order = paired ? paired_order_of(item, tiles, second)
                             : order_of(item - sequence.first_tile * heads, tiles,
                                        packed ? heads : heads * batch.sequences, Kept == kQueries ? group : 1);
  if (!packed) sequence = dense_sequence(batch, order.head / heads);

  const int shift = sequence.keys - sequence.queries, head = order.head % heads;
  const int low = shift - min(p.left, sequence.keys), high = shift + min(p.right, sequence.queries);
  work.first_row = length - Rows * (Kept == kQueries ? order.tile + 1 : tiles - order.tile);
  work.low = Kept == kQueries ? low : -high;
  work.high = Kept == kQueries ? high : -low;
  work.kept_at = Kept == kQueries ? sequence.query_at : sequence.key_at;
  work.walked_at = Kept == kQueries ? sequence.key_at : sequence.query_at;
  work.kept_head = head;
  work.walked_head = Kept == kQueries ? head / group : head * group;
  work.result = (work.kept_at * (packed ? 1 : tokens) + work.first_row) * heads + head;
  work.lse = lse_index(batch, sequence, head) + work.first_row;
  work.padded = padded_index(batch, sequence, Kept == kQueries ? head : work.walked_head);

  const int columns = Kept == kQueries ? sequence.keys : sequence.queries;
  const int begin = max(max(work.first_row, 0) + work.low, 0);
  const int end = min(max(work.first_row + Rows + work.high, 0), columns);
  // Tiles of queries keep to the grid of the slots.
  work.end = Kept == kQueries ? end : end + uint32_t(columns - end) % Step;
  work.tiles = end > begin ? tiles_of(work.end - begin, Step) : 0;
  // This holds without pairs too, so that the order of a sum does not depend on the size of the batch.
  work.rising = Kept == kKeys && p.right != kUnbounded && 2 * order.tile >= tiles;
  return paired && 2 * order.tile + 1 < tiles;
}

}  // namespace sennit::attention::hopper
