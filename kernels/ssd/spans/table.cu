// Tells a scan where its spans lie and where the state after each one goes, without the host reading an index.
//
// A scan writes a span's state to one address at most, so that it needs no search. Where the caller asks for a span
// twice, either request gets the address, and the other is copied from it afterwards: the bits are the same.
//
// After a fault every span is empty and no state is wanted, so that a route stays in bounds.
#include "primitives/barrier.cuh"
#include "ssd/spans/spoil.cuh"

namespace sennit::ssd {

// The span whose state is entry i, or -1. A negative index counts from the end.
SENNIT_DEVICE int wanted_span(const WantedStates& wanted, int i, int spans) {
  if (!wanted.indices.data) return wanted.first_span + i;
  const int64_t index = load_index(wanted.indices.data, i, wanted.indices.dtype);
  return index < -spans || index >= spans ? -1 : static_cast<int>(index < 0 ? index + spans : index);
}

// Null if a pool has no slot for it.
SENNIT_DEVICE uint8_t* wanted_place(const WantedStates& wanted, int i) {
  const int entry = wanted.passages ? wanted.passages[i].last : i;
  return entry < 0 ? nullptr : wanted.states + entry * wanted.pitch;
}

SENNIT_DEVICE int given_offset(const SpanTableParams& p, int i) { return load_index(p.given.data, i, p.given.dtype); }

// This thread's first bad id or pick, or a fault of kind -1.
SENNIT_DEVICE Fault find_bad_index(const SpanTableParams& p) {
  Fault own{-1};
  const auto check = [&](const DenseArray& indices, int count, int kind, int64_t low, int64_t high) {
#pragma unroll 1
    for (int i = threadIdx.x; indices.data && i < count; i += kSpanThreads) {
      const int64_t value = load_index(indices.data, i, indices.dtype);
      if (own.kind < 0 && (value < low || value >= high)) own = {kind, i, value, 0, high};
    }
  };
  check(p.ids, p.spans, kFaultChunkId, INT64_MIN, p.initial_count);
  check(p.wanted[0].indices, p.wanted[0].count, kFaultLastPick, -p.spans, p.spans);
  check(p.wanted[1].indices, p.wanted[1].count, kFaultIntermediatePick, -p.spans, p.spans);
  return own;
}

// The offsets of sequences are reported by ssd_sequence_check instead.
SENNIT_DEVICE bool is_valid(const SpanTableParams& p) {
  const bool reports = blockIdx.x == 0 && !p.padded;
  if (!check_offsets(p.faults, p.given, p.spans - 2 * p.padded, p.given_tokens, reports, p.given_tokens)) return false;
  const Fault own = find_bad_index(p);
  if (reports && own.kind >= 0) report(p.faults, own);
  return !any_in_block(own.kind >= 0);
}

SENNIT_DEVICE void fill_table(const SpanTableParams& p, bool valid) {
  for (int entry = threadIdx.x; entry <= p.spans; entry += kSpanThreads) {
    const bool is_last = p.padded && entry == p.spans;
    p.offsets[entry] = is_last ? p.tokens : valid && entry >= p.padded ? given_offset(p, entry - p.padded) : 0;
    if (entry < p.spans) p.destinations[entry] = nullptr;
  }
  if (!valid) return;
  sync_block();
  for (const WantedStates& wanted : p.wanted) {
    for (int i = threadIdx.x; i < wanted.count; i += kSpanThreads) {
      const int span = wanted_span(wanted, i, p.spans);
      const bool empty_sequence = p.padded && i > 0 && p.offsets[span] == p.offsets[span + 1];
      uint8_t* place = wanted_place(wanted, i);
      if (place && !empty_sequence) p.destinations[span] = place;
    }
  }
}

// Block 0 makes the table. The others zero the rows of out that lie outside all spans, or spoil the results.
SENNIT_KERNEL(kSpanThreads, 1) ssd_span_table(SENNIT_PARAMS(SpanTableParams) p) {
  const bool valid = is_valid(p);
  if (blockIdx.x == 0) return fill_table(p, valid);
  if (!valid) {
    spoil(p.out, p.tokens * p.row_halves, blockIdx.x - 1, gridDim.x - 1);
    for (const WantedStates& wanted : p.wanted) {
      if (!wanted.passages) spoil(wanted.states, wanted.count * p.state_bytes / 2, blockIdx.x - 1, gridDim.x - 1);
    }
    return;
  }
  const int begin = given_offset(p, 0), inside = given_offset(p, p.spans) - begin;
  for (int outside = blockIdx.x - 1; outside < p.tokens - inside; outside += gridDim.x - 1) {
    uint16_t* row = p.out + (outside < begin ? outside : outside + inside) * p.row_halves;
    for (int64_t i = threadIdx.x; i < p.row_halves; i += kSpanThreads) row[i] = 0;
  }
}

template <class Word>
SENNIT_DEVICE void copy_or_zero(uint8_t* target, const uint8_t* source, int64_t bytes) {
  const int64_t words = bytes / sizeof(Word);
  for (int64_t i = blockIdx.y * kSpanThreads + threadIdx.x; i < words; i += gridDim.y * kSpanThreads) {
    reinterpret_cast<Word*>(target)[i] = source ? reinterpret_cast<const Word*>(source)[i] : Word{};
  }
}

// Writes each wanted state (x) that the scan did not, in parts (y). Only an empty sequence or a fault leaves a
// span without an address.
SENNIT_KERNEL(kSpanThreads, 1) ssd_span_copies(SENNIT_PARAMS(SpanTableParams) p) {
  const bool second = static_cast<int>(blockIdx.x) >= p.wanted[0].count;
  const WantedStates& wanted = p.wanted[second];
  const int i = blockIdx.x - (second ? p.wanted[0].count : 0), span = wanted_span(wanted, i, p.spans);
  uint8_t* target = wanted_place(wanted, i);
  const uint8_t* source = span < 0 ? nullptr : p.destinations[span];
  if (!target || source == target || (!source && !p.padded)) return;
  if (p.state_bytes % 16 == 0) return copy_or_zero<Vector<uint32_t, 4>>(target, source, p.state_bytes);
  copy_or_zero<uint16_t>(target, source, p.state_bytes);
}

}  // namespace sennit::ssd
