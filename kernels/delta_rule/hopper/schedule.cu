// Turns a batch into the scans' table of segments, on the device, so that no call waits for the offsets.
#include "delta_rule/activations.cuh"
#include "delta_rule/hopper/params.cuh"
#include "delta_rule/recurrence/marks.cuh"
#include "primitives/barrier.cuh"
#include "primitives/grid.cuh"
#include "tiles/runs.cuh"

namespace sennit::delta_rule::hopper {

// Blocks start in the table's order, so the longest segments go first. Past this many, the order no longer matters.
constexpr int kMostSorted = 1024;

struct Counts {
  int chunks, segments, cuts;
  int longest;  // sequence, in chunks
};

struct ScheduleShared {
  Segment unsorted[kMostSorted];
  Counts counts[kHelperThreads];
  int largest_offset[kHelperThreads];
};
static_assert(sizeof(ScheduleShared) <= kScheduleSharedBytes);

// Calls visit(segment, index) for the segments of sequences `first` to before `end`. Returns `counts` advanced past
// them.
template <class Visit>
SENNIT_DEVICE Counts for_segments(const ScheduleParams& p, int first, int end, int begin, bool cuts, Counts counts,
                                  Visit visit) {
  for (int sequence = first; sequence < end; ++sequence) {
    const int stop =
        p.offsets.data ? max(begin, load_offset(p.offsets.data, sequence + 1, p.offsets.dtype, p.tokens)) : p.tokens;
    const int chunks = (stop - begin + kChunk - 1) / kChunk;
    const int pieces = cuts ? max((chunks + p.piece_chunks - 1) / p.piece_chunks, 1) : 1;
    const int each = chunks / pieces, longer = chunks % pieces;
    for (int piece = 0; piece < pieces; ++piece) {
      const int from = begin + (piece * each + min(piece, longer)) * kChunk, own = each + (piece < longer);
      const int length = min(own * kChunk, stop - from);
      visit(Segment{sequence, p.offsets.data ? 0 : sequence, from, length, counts.chunks, piece, pieces, counts.cuts},
            counts.segments);
      counts = {counts.chunks + own, counts.segments + 1, counts.cuts + (pieces > 1), max(counts.longest, chunks)};
    }
    if (p.offsets.data) begin = stop;
  }
  return counts;
}

// Starts the mark of one head of a sequence from its first tokens, which spares the scans most heads that have one.
SENNIT_DEVICE void start_mark(const ScheduleParams& p, int64_t number) {
  constexpr int kTokens = 16;
  if (number >= int64_t(p.sequences) * p.heads) return;
  const int sequence = number / p.heads, head = number % p.heads;
  const auto offset = [&](int i) { return load_offset(p.offsets.data, i, p.offsets.dtype, p.tokens); };
  const int begin = p.offsets.data ? offset(sequence) : 0, end = p.offsets.data ? offset(sequence + 1) : p.tokens;
  bool found = false;
  if (begin < end) {
    Element beta[kTokens];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const int64_t index = row_index(p.beta, p.offsets.data ? 0 : sequence, min(begin + t, end - 1), head);
      beta[t].fetch(p.beta.data, index, p.beta.dtype);
    }
#pragma unroll
    for (const Element& raw : beta)
      found |= needs_mark(p.marks, activate_beta(raw.value(p.beta.dtype), p.beta_ceiling).value);
  }
  p.marks.heads[1 + number] = found;
}

// The first block makes the table, and each of its threads takes a run of sequences. Any others start the marks.
SENNIT_KERNEL(kHelperThreads, 1) kda_hopper_schedule(SENNIT_PARAMS(ScheduleParams) p) {
  release_next_grid();
  if (blockIdx.x > 0) return start_mark(p, int64_t(blockIdx.x - 1) * kHelperThreads + threadIdx.x);
  ScheduleShared& shared = shared_memory<ScheduleShared>();
  const int thread = threadIdx.x, run = (p.sequences + kHelperThreads - 1) / kHelperThreads;
  const int first = min(thread * run, p.sequences), end = min(first + run, p.sequences);
  const int busy = (p.sequences + run - 1) / run;

  if (p.marks.heads && thread == 0) p.marks.heads[0] = 0;

  int begin = 0;
  if (p.offsets.data) {
    int largest = 0;
    for (int i = first; i < end; ++i)
      largest = max(largest, load_offset(p.offsets.data, i + 1, p.offsets.dtype, p.tokens));
    shared.largest_offset[thread] = largest;
    begin = load_offset(p.offsets.data, 0, p.offsets.dtype, p.tokens);
    sync_block();
    for (int other = 0; other < min(thread, busy); ++other) begin = max(begin, shared.largest_offset[other]);
  }

  shared.counts[thread] = for_segments(p, first, end, begin, true, {}, [](const Segment&, int) {});
  sync_block();
  Counts before = {}, total = {};
  for (int other = 0; other < busy; ++other) {
    if (other == thread) before = total;
    const Counts more = shared.counts[other];
    total = {total.chunks + more.chunks, total.segments + more.segments, total.cuts + more.cuts,
             max(total.longest, more.longest)};
  }
  const bool cuts = total.longest >= p.worth_cutting;
  if (!cuts) before.segments = first, total.segments = p.sequences, before.cuts = total.cuts = 0;

  const bool sorted = total.segments <= kMostSorted;
  for_segments(p, first, end, begin, cuts, before, [&](const Segment& segment, int index) {
    (sorted ? shared.unsorted : p.segments)[index] = segment;
    if (segment.pieces > 1) p.cuts[segment.cut] = segment;
    if (!p.starts) return;
    if (segment.piece == 0) p.starts[segment.sequence] = {segment.begin, segment.first_chunk};
    if (index == total.segments - 1) p.starts[p.sequences] = {segment.begin + segment.length, total.chunks};
  });
  for (int i = total.segments + thread; i < p.max_segments; i += kHelperThreads) p.segments[i] = {};
  for (int i = total.cuts + thread; i < p.max_cuts; i += kHelperThreads) p.cuts[i] = {};
  if (!sorted) return;
  sync_block();
  for (int i = thread; i < total.segments; i += kHelperThreads) {
    int rank = 0;
    for (int j = 0; j < total.segments; ++j) rank += shared.unsorted[j].length + (j < i) > shared.unsorted[i].length;
    p.segments[rank] = shared.unsorted[i];
  }
}

}  // namespace sennit::delta_rule::hopper
