// Cuts packed rows into chunks, on the device, so that no call waits for seq_idx or for offsets. No chunk holds two
// sequences: a mask would keep one's values from the other, but not its NaNs.
#include "primitives/barrier.cuh"
#include "ssd/hopper/marks.cuh"
#include "tiles/elements.cuh"
#include "tiles/lanes.cuh"

namespace sennit::ssd::hopper {

// A warp finds one word of marks.
SENNIT_KERNEL(kHelperThreads, 1) ssd_hopper_mark(SENNIT_PARAMS(SsdMarkParams) p) {
  const int64_t word = int64_t(blockIdx.x) * (kHelperThreads / 32) + threadIdx.x / 32;
  if (word >= p.words) return;
  const int token = word % p.marks.pitch * 32 + threadIdx.x % 32;
  const int64_t at = word / p.marks.pitch * p.tokens + token;
  const uint32_t bits =
      ballot(token > 0 && token < p.tokens &&
             load_index(p.seq_idx.data, at, p.seq_idx.dtype) != load_index(p.seq_idx.data, at - 1, p.seq_idx.dtype));
  if (threadIdx.x % 32 == 0) p.marks.words[word] = bits;
}

// A unit is a span, or else 64 tokens. Says where the state at its start comes from, if no mark is there.
SENNIT_DEVICE int unit_source(const SsdScheduleParams& p, int row, int unit) {
  if (!p.ids.data) return unit == 0 ? row : kCarried;
  const int64_t id = load_index(p.ids.data, unit, p.ids.dtype);
  if (unit > 0 && id == load_index(p.ids.data, unit - 1, p.ids.dtype)) return kCarried;
  return id >= 0 && id < p.initial_count ? int(id) : kZeros;
}

// Calls visit(chunk) for the aligned chunks that begin from token `from` to before `to`.
template <class Visit>
SENNIT_DEVICE void for_aligned_chunks(const SsdScheduleParams& p, int row, int from, int to, Visit visit) {
  if (from >= to) return;
  int start = from;
  while (start > 0 && !is_marked(p.marks, row, start)) {
    const bool is_bare = start % 32 == 31 && !p.marks.words[int64_t(row) * p.marks.pitch + start / 32];
    start -= is_bare ? 32 : 1;
  }
  const int phase = (from - max(start, 0)) % kChunk;
  for (int begin = sequence_end(p.marks, row, from, min(from + (kChunk - phase) % kChunk, p.tokens)); begin < to;) {
    const int stop = sequence_end(p.marks, row, begin, min(begin + kChunk, p.tokens));
    visit(Chunk{begin, stop - begin, begin == 0 ? row : is_marked(p.marks, row, begin) ? kZeros : kCarried, -1});
    begin = stop;
  }
}

// Calls visit(chunk) for the chunks of the units from `first` to before `last`. An empty span has one.
template <class Visit>
SENNIT_DEVICE void for_chunks(const SsdScheduleParams& p, int row, int first, int last, Visit visit) {
  if (p.aligned) return for_aligned_chunks(p, row, first * kChunk, min(last * kChunk, p.tokens), visit);
  for (int unit = first; unit < last; ++unit) {
    int begin = p.offsets ? p.offsets[unit] : unit * kChunk, source = unit_source(p, row, unit);
    const int end = p.offsets ? p.offsets[unit + 1] : min(begin + kChunk, p.tokens);
    do {
      const int stop = sequence_end(p.marks, row, begin, min(begin + kChunk, end));
      if (stop > begin && is_marked(p.marks, row, begin)) source = kZeros;
      visit(Chunk{begin, stop - begin, source, p.offsets && stop == end ? unit : -1});
      begin = stop, source = kCarried;
    } while (begin < end);
  }
}

// One block for each row. Each thread takes a run of units.
SENNIT_KERNEL(kHelperThreads, 1) ssd_hopper_schedule(SENNIT_PARAMS(SsdScheduleParams) p) {
  auto& totals = shared_memory<int[kHelperThreads / 32]>();
  const int row = blockIdx.x, thread = threadIdx.x;
  const int units = p.offsets ? p.spans : (p.tokens + kChunk - 1) / kChunk;
  const int run = (units + kHelperThreads - 1) / kHelperThreads;
  const int first = min(thread * run, units), last = min(first + run, units);

  int own = 0;
  for_chunks(p, row, first, last, [&](const Chunk&) { ++own; });
  int index = sum_before_lane(own) + own;
  if (thread % 32 == 31) totals[thread / 32] = index;
  sync_block();
  for (int warp = 0; warp < thread / 32; ++warp) index += totals[warp];
  if (thread == kHelperThreads - 1) p.table.counts[row] = index;
  Chunk* next = p.table.chunks + int64_t(row) * p.table.pitch + (index - own);
  for_chunks(p, row, first, last, [&](const Chunk& chunk) { *next++ = chunk; });
}

}  // namespace sennit::ssd::hopper
