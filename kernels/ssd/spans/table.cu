// Tells a scan where its spans lie and where the state after each one goes, without the host reading an index.
//
// A scan writes a span's state to one address at most, so that it needs no search. Where the caller asks for a span
// twice, either request gets the address, and the other is copied from it afterwards: the bits are the same.
#include "primitives/barrier.cuh"
#include "primitives/warp.cuh"
#include "ssd/spans/params.cuh"
#include "tiles/elements.cuh"

namespace sennit::ssd {

// The span whose state is entry i, or -1. A negative index counts from the end.
SENNIT_DEVICE int wanted_span(const WantedStates& wanted, int i, int spans) {
  if (!wanted.indices.data) return wanted.first_span + i;
  const int64_t index = load_index(wanted.indices.data, i, wanted.indices.dtype);
  return index < -spans || index >= spans ? -1 : static_cast<int>(index < 0 ? index + spans : index);
}

SENNIT_DEVICE int clamped_offset(const SpanTableParams& p, int entry) {
  if (p.padded && entry == 0) return 0;
  if (p.padded && entry == p.spans) return p.tokens;
  return load_offset(p.given.data, entry - p.padded, p.given.dtype, p.tokens);
}

// Returns the last of the running maxima of the offsets, and stores them all if asked.
SENNIT_DEVICE int run_offsets(const SpanTableParams& p, bool store) {
  auto& largest = shared_memory<int[kSpanThreads / 32]>();
  const int warp = threadIdx.x / 32;
  int carried = 0;
  for (int first = 0; first <= p.spans; first += kSpanThreads) {
    const int entry = first + threadIdx.x;
    int offset = max(carried, clamped_offset(p, min(entry, p.spans)));
    for (int distance = 1; distance < 32; distance *= 2) offset = max(offset, shuffle_up(offset, distance));
    if (threadIdx.x % 32 == 31) largest[warp] = offset;
    sync_block();
    for (int other = 0; other < kSpanThreads / 32; ++other) {
      if (other < warp) offset = max(offset, largest[other]);
      carried = max(carried, largest[other]);
    }
    if (store && entry <= p.spans) p.offsets[entry] = offset;
    sync_block();
  }
  return carried;
}

SENNIT_DEVICE void fill_destinations(const SpanTableParams& p) {
  for (int span = threadIdx.x; span < p.spans; span += kSpanThreads) p.destinations[span] = nullptr;
  sync_block();
  for (const WantedStates& wanted : p.wanted) {
    for (int i = threadIdx.x; i < wanted.count; i += kSpanThreads) {
      const int span = wanted_span(wanted, i, p.spans);
      const bool empty_sequence = p.padded && i > 0 && p.offsets[span] == p.offsets[span + 1];
      if (span >= 0 && !empty_sequence) p.destinations[span] = wanted.states + i * p.state_bytes;
    }
  }
}

// Block 0 makes the table. The others zero the rows of out that lie outside all spans.
SENNIT_KERNEL(kSpanThreads, 1) ssd_span_table(SENNIT_PARAMS(SpanTableParams) p) {
  const int begin = clamped_offset(p, 0), inside = run_offsets(p, blockIdx.x == 0) - begin;
  if (blockIdx.x == 0) return fill_destinations(p);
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

// Writes each wanted state (x) that the scan did not, in parts (y).
SENNIT_KERNEL(kSpanThreads, 1) ssd_span_copies(SENNIT_PARAMS(SpanTableParams) p) {
  const bool second = static_cast<int>(blockIdx.x) >= p.wanted[0].count;
  const WantedStates& wanted = p.wanted[second];
  const int i = blockIdx.x - (second ? p.wanted[0].count : 0), span = wanted_span(wanted, i, p.spans);
  uint8_t* target = wanted.states + i * p.state_bytes;
  const uint8_t* source = span < 0 ? nullptr : p.destinations[span];
  if (source == target) return;
  if (p.state_bytes % 16 == 0) return copy_or_zero<Vector<uint32_t, 4>>(target, source, p.state_bytes);
  copy_or_zero<uint16_t>(target, source, p.state_bytes);
}

}  // namespace sennit::ssd
