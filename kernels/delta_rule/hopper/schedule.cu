// Turns a batch into the scans' table of segments, on the device, so that no call waits for the offsets.
// Its loops stay rolled, since its code would push the scan's out of the instruction cache.
#include "delta_rule/activations.cuh"
#include "delta_rule/hopper/segment.cuh"
#include "delta_rule/recurrence/marks.cuh"
#include "primitives/barrier.cuh"
#include "primitives/grid.cuh"
#include "tiles/runs.cuh"

namespace sennit::delta_rule::hopper {

// Blocks start in the table's order, so the longest segments go first. Past this many, the order no longer matters.
constexpr int kMostSorted = 1024;

constexpr int kMarksInBlock = kHelperThreads / kMarkTokens;

struct Counts {
  int chunks, segments, cuts;
  int longest;    // sequence, in chunks
  int sequences;  // that are not brief
};

struct ScheduleShared {
  Segment unsorted[kMostSorted];
  Counts counts[kHelperThreads];
  int largest_offset[kHelperThreads];
};
static_assert(sizeof(ScheduleShared) <= kScheduleSharedBytes);

// How many values fill the room that so many take on a tape, of which no byte may stay unwritten.
template <class T>
SENNIT_DEVICE int64_t padded(int64_t count) {
  return (count * sizeof(T) + kTapeAlignment - 1) / kTapeAlignment * (kTapeAlignment / sizeof(T));
}

// Calls visit(segment, index) for the segments of sequences `first` to before `end`. Returns `counts` advanced past
// them. It fills their entries of `starts`, unless that is null.
template <class Visit>
SENNIT_DEVICE Counts for_segments(const ScheduleParams& p, int first, int end, int begin, bool cuts, Counts counts,
                                  PortableStart* starts, Visit visit) {
#pragma unroll 1
  for (int sequence = first; sequence < end; ++sequence) {
    const int stop =
        p.offsets.data ? max(begin, load_offset(p.offsets.data, sequence + 1, p.offsets.dtype, p.tokens)) : p.tokens;
    const bool brief = stop - begin < p.fewest_tokens;
    const int chunks = brief ? 0 : (stop - begin + kChunk - 1) / kChunk;
    if (starts) starts[sequence] = {begin, counts.chunks};
    if (starts && sequence == p.sequences - 1) starts[p.sequences] = {stop, counts.chunks + chunks};
    const int pieces = brief ? 0 : cuts ? max((chunks + p.piece_chunks - 1) / p.piece_chunks, 1) : 1;
    const int batch = p.offsets.data ? 0 : sequence;
    const Segment whole = {sequence, batch, begin, stop - begin, counts.chunks, 0, pieces, counts.cuts};
#pragma unroll 1
    for (int piece = 0; piece < pieces; ++piece) visit(piece_of(whole, piece), counts.segments + piece);
    counts = {counts.chunks + chunks, counts.segments + pieces, counts.cuts + (pieces > 1 ? pieces : 0),
              max(counts.longest, chunks), counts.sequences + !brief};
    if (p.offsets.data) begin = stop;
  }
  return counts;
}

// Starts the mark of one head of a sequence from its first tokens, which spares the scans most heads that have one.
// Each thread reads one token.
SENNIT_DEVICE void start_mark(const ScheduleParams& p) {
  const unsigned number = (blockIdx.x - 1) * kMarksInBlock + threadIdx.x / kMarkTokens, heads = p.heads;
  const int sequence = number / heads, token = threadIdx.x % kMarkTokens;
  bool found = false;
  if (sequence < p.sequences) {
    const auto offset = [&](int i) { return load_offset(p.offsets.data, i, p.offsets.dtype, p.tokens); };
    const int begin = p.offsets.data ? offset(sequence) : 0, end = p.offsets.data ? offset(sequence + 1) : p.tokens;
    if (token < end - begin) {
      const int64_t index = row_index(p.beta, p.offsets.data ? 0 : sequence, begin + token, number % heads);
      found = needs_mark(p.marks, activate_beta(load_float(p.beta.data, index, p.beta.dtype), p.beta_ceiling).value);
    }
  }
  const bool any = (ballot(found) >> threadIdx.x % 32) & ((1u << kMarkTokens) - 1);
  if (sequence < p.sequences && token == 0) p.marks.heads[1 + number] = any;
}

// The first block makes the table, and each of its threads takes a run of sequences. Any others start the marks.
SENNIT_KERNEL(kHelperThreads, 1) kda_hopper_schedule(SENNIT_PARAMS(ScheduleParams) p) {
  release_next_grid();
  if (blockIdx.x > 0) return start_mark(p);
  ScheduleShared& shared = shared_memory<ScheduleShared>();
  const int thread = threadIdx.x, run = (p.sequences + kHelperThreads - 1) / kHelperThreads;
  const int first = min(thread * run, p.sequences), end = min(first + run, p.sequences);
  const int busy = (p.sequences + run - 1) / run;

  const int64_t marks = 1 + int64_t(p.sequences) * p.heads;
  if (p.marks.heads && thread == 0) p.marks.heads[0] = 0;
  if (p.marks.heads && marks + thread < padded<uint8_t>(marks)) p.marks.heads[marks + thread] = 0;

  int begin = 0;
  if (p.offsets.data) {
    int largest = 0;
#pragma unroll 1
    for (int i = first; i < end; ++i)
      largest = max(largest, load_offset(p.offsets.data, i + 1, p.offsets.dtype, p.tokens));
    shared.largest_offset[thread] = largest;
    begin = load_offset(p.offsets.data, 0, p.offsets.dtype, p.tokens);
    sync_block();
#pragma unroll 4
    for (int other = 0; other < min(thread, busy); ++other) begin = max(begin, shared.largest_offset[other]);
  }

  shared.counts[thread] = for_segments(p, first, end, begin, true, {}, nullptr, [](const Segment&, int) {});
  sync_block();
  Counts before = {}, total = {};
#pragma unroll 4
  for (int other = 0; other < busy; ++other) {
    if (other == thread) before = total;
    const Counts more = shared.counts[other];
    total = {total.chunks + more.chunks, total.segments + more.segments, total.cuts + more.cuts,
             max(total.longest, more.longest), total.sequences + more.sequences};
  }
  const bool cuts = total.longest >= p.worth_cutting;
  if (!cuts) before.segments = before.sequences, total.segments = total.sequences, before.cuts = total.cuts = 0;

  const bool sorted = total.segments <= kMostSorted;
  for_segments(p, first, end, begin, cuts, before, p.starts, [&](const Segment& segment, int index) {
    (sorted ? shared.unsorted : p.segments)[index] = segment;
    if (segment.pieces > 1) p.cuts[segment.cut] = segment;
  });
#pragma unroll 1
  for (int i = total.segments + thread; i < padded<Segment>(p.max_segments); i += kHelperThreads) p.segments[i] = {};
#pragma unroll 1
  for (int i = total.cuts + thread; i < padded<Segment>(p.max_cuts); i += kHelperThreads) p.cuts[i] = {};
  if (!sorted) return;
  sync_block();
#pragma unroll 1
  for (int i = thread; i < total.segments; i += kHelperThreads) {
    int rank = 0;
#pragma unroll 4
    for (int j = 0; j < total.segments; ++j) rank += shared.unsorted[j].length + (j < i) > shared.unsorted[i].length;
    p.segments[rank] = shared.unsorted[i];
  }
}

}  // namespace sennit::delta_rule::hopper
