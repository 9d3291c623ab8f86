// Lists the tiles of a packed batch on the device, so that no call waits for the offsets. Bad ones leave no tile.
#include "attention/hopper/work.cuh"
#include "attention/offsets/check.cuh"
#include "primitives/barrier.cuh"

namespace sennit::attention::hopper {

struct Span {
  int begin, length;
};

// The rows past the last offset are one more sequence, whose other side is empty.
SENNIT_DEVICE Span span_of(const offsets::OffsetCheck& p, int side, int sequence, bool listed) {
  const int32_t* offsets = static_cast<const int32_t*>(p.offsets[side].data);
  const auto offset = [&](int i) { return min(max(offsets[i], 0), p.tokens[side]); };
  if (sequence > p.sequences) return {0, 0};
  const int begin = offset(sequence);
  const int end = sequence < p.sequences ? offset(sequence + 1) : listed ? p.tokens[side] : begin;
  return {begin < end ? begin : 0, max(end - begin, 0)};
}

// Each thread takes one sequence of a round, and a round's longest sequences come first.
SENNIT_KERNEL(kHelperThreads, 1) attention_hopper_table(SENNIT_PARAMS(TileTableParams) p) {
  int* all_tiles = shared_memory<int[kHelperThreads]>();
  const int side = blockIdx.x, thread = threadIdx.x, sequences = p.batch.sequences;
  const TileTable& table = p.tables[side];
  int64_t total = 0;  // Offsets that decrease can ask for more than there is room for.
  bool bad = false;
  for (int round = 0; round <= sequences; round += kHelperThreads) {
    const int index = round + thread;
    bad |= offsets::is_bad(p.batch, min(index, sequences));
    const Span queries = span_of(p.batch, kQueries, index, side == kQueries);
    const Span keys = span_of(p.batch, kKeys, index, side == kKeys);
    const int tiles = all_tiles[thread] = tiles_of(side == kQueries ? queries.length : keys.length, table.rows);
    sync_block();
    int64_t first = total;
    for (int other = 0; other < min(kHelperThreads, sequences + 1 - round); ++other) {
      const int others = all_tiles[other];
      first += others + (other < thread) > tiles ? others : 0;
      total += others;
    }
    const int slot = queries.begin / kSlotRows + index;
    for (int64_t i = first; i < min(first + tiles, int64_t(table.capacity)); ++i) {
      table.entries[i] = {queries.begin, queries.length, keys.begin, keys.length, slot, int(first)};
    }
    sync_block();
  }
  bad = any_in_block(bad);
  if (bad && side == kQueries) offsets::refuse(p.batch);
  if (thread > 0) return;
  *table.count = bad ? 0 : min(total, int64_t(table.capacity));
  if (side == kQueries) *p.tickets = 0;
}

}  // namespace sennit::attention::hopper
