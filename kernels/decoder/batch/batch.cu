// The kernels between a pass's sequences and their pools.
#include "decoder/batch/rows.cuh"
#include "decoder/open/params.cuh"
#include "faults/checks.cuh"

namespace sennit::decoder {

// Starts a step. A block checks one row, leaves its indices for the later kernels, and looks up its token. A faulty
// row becomes padding whose vector is NaN, which then reaches all of its logits.
SENNIT_KERNEL(kRowThreads, 1) decoder_begin(SENNIT_PARAMS(BeginParams) p) {
  const BatchRows& rows = p.rows;
  const int row = blockIdx.x;
  const auto entry = [&](const DenseArray& array, int64_t otherwise) {
    return array.data ? load_index(array.data, row, array.dtype) : otherwise;
  };
  const int64_t token = entry(p.tokens, 0), length = entry(p.lengths, 0), start = entry(p.starts, 0);
  const int64_t position = entry(p.positions, length - start);
  int64_t slot = entry(p.slots, 0) < 0 ? kPaddingSlot : row;
  if (p.slot_count) slot = checked_slot(p.faults, p.slots, rows.count, row, p.slot_count, true);

  const auto require = [&](int kind, int64_t value, int64_t end, int64_t high) {
    if (slot < 0 || (value >= 0 && value < end)) return;
    if (threadIdx.x == 0) report(p.faults, {kind, row, value, 0, high});
    slot = kFaultySlot;
  };
  require(kFaultToken, token, p.vocabulary, p.vocabulary);
  require(kFaultRoom, length, p.capacity, p.capacity);
  require(kFaultStart, start, length + 1, length);
  if (rows.table && slot >= 0) {
    bool found = false;
    for (int column = threadIdx.x; column <= static_cast<int>(length) / rows.page_size && !found;
         column += kRowThreads) {
      const int page = rows.table[int64_t{row} * rows.table_pitch + column];
      found = page < 0 || page >= rows.pages;
      if (found) report(p.faults, {kFaultTable, row, page, column, rows.pages});
    }
    if (any_in_block(found)) slot = kFaultySlot;
  }

  const bool runs = slot >= 0;
  if (threadIdx.x == 0) {
    rows.slots[row] = runs ? slot : -1;
    rows.lengths[row] = runs ? length : 0;
    rows.ends[row] = runs ? length + 1 : 0;
    rows.starts[row] = runs ? start : 0;
    rows.homes[row] = row;
    rows.positions[row] = runs ? position : 0;
  }
  const int halves = p.columns * (element_bytes(p.dtype) / 2);
  const uint16_t* __restrict__ vector = static_cast<const uint16_t*>(p.embedding) + (runs ? token : 0) * halves;
  uint16_t* __restrict__ out = static_cast<uint16_t*>(p.x) + int64_t{row} * halves;
  const uint16_t filler = slot == kFaultySlot ? 0x7fff : 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < halves; i += kRowThreads) out[i] = runs ? vector[i] : filler;
}

// Block (sequence, part) copies kMoveWords of a state.
SENNIT_KERNEL(kRowThreads, 1) decoder_move_states(SENNIT_PARAMS(MoveStatesParams) p) {
  const int sequence = blockIdx.x, slot = p.rows.slots[sequence];
  const bool is_empty = slot < 0 || (p.gathers && p.rows.lengths[sequence] == 0);
  if (is_empty && !p.gathers) return;
  if (p.at_edges && (p.rows.ends[sequence] - p.rows.starts[sequence]) % kOpenTokens) return;
  uint32_t *pooled = p.pool + max(slot, 0) * p.slot_pitch, *own = p.states + int64_t{sequence} * p.words;
  const uint32_t* __restrict__ source = p.gathers ? pooled : own;
  uint32_t* __restrict__ target = p.gathers ? own : pooled;
  const int first = blockIdx.y * kMoveWords, end = min(first + kMoveWords, p.words);
#pragma unroll 8
  for (int i = first + threadIdx.x; i < end; i += kRowThreads) target[i] = is_empty ? 0 : source[i];
}

// A block stores one token's heads.
SENNIT_KERNEL(kRowThreads, 1) decoder_store_keys(SENNIT_PARAMS(StoreKeysParams) p) {
  const int token = blockIdx.x, sequence = sequence_of(p.rows, token);
  if (p.rows.slots[sequence] < 0) return;
  const int home = p.rows.homes[sequence], index = p.rows.lengths[sequence] + token - first_token(p.rows, sequence);
  const Place place = place_of(p.rows, home, index);
  if (place.page < 0 || place.page >= p.rows.pages) {
    if (threadIdx.x == 0) report(p.faults, {kFaultTable, home, place.page, index / p.rows.page_size, p.rows.pages});
    return;
  }
  const int halves = p.size * (element_bytes(p.pool.dtype) / 2);
  for (int i = threadIdx.x; i < p.heads * halves; i += kRowThreads) {
    const uint16_t* fresh = reinterpret_cast<const uint16_t*>(address_of(p.fresh, {0, token}, i / halves));
    reinterpret_cast<uint16_t*>(address_of(p.pool, place, i / halves))[i % halves] = fresh[i % halves];
  }
}

// The ends of a convolution. A thread takes one channel of a sequence: it computes the first outputs, which see the
// history, and then keeps the last inputs. In a step that is the whole convolution.
SENNIT_KERNEL(kRowThreads, 1) decoder_edges(SENNIT_PARAMS(EdgesParams) p) {
  const Filters& f = p.filters;
  const int sequence = blockIdx.x, own = blockIdx.y * kRowThreads + threadIdx.x, slot = p.rows.slots[sequence];
  if (own >= f.channels) return;
  const int first = first_token(p.rows, sequence), end = first_token(p.rows, sequence + 1);
  if (slot < 0) return store_float(p.out, int64_t{first} * f.channels + own, p.dtype, 0.0f);
  Channel channel(f, slot, own, !p.rows.offsets || p.rows.lengths[sequence] > 0, p.dtype);
  const auto advance = [&](int token) { return channel.advance(load_float(p.x, token * p.pitch + own, p.dtype)); };
  const int edge = min(first + f.taps - 1, end);
  for (int token = first; token < edge; ++token) {
    store_float(p.out, int64_t{token} * f.channels + own, p.dtype, silu(advance(token)).value);
  }
  for (int token = max(edge, end - f.taps + 1); token < end; ++token) advance(token);
  channel.store(f, slot, own, p.dtype);
}

}  // namespace sennit::decoder
