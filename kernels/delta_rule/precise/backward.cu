// The backward of the marked heads: the precise scan of Z, and the portable route's gradients of each chunk.
//
// Z of all chunks would take memory from every call that might have a mark. So the chunks, numbered over all
// sequences, go in windows from the last to the first. A round scans one window and finds the gradients of the one
// before, and needs only that all earlier rounds have finished. Blocks draw their tasks in order, so none waits for a
// task that no running block has.
#include "delta_rule/portable/chunked/gdn_gradients.cuh"
#include "delta_rule/portable/chunked/kda_gradients.cuh"
#include "delta_rule/precise/scan.cuh"
#include "primitives/atomic.cuh"

namespace sennit::delta_rule::portable {

// Chunks `first` to before `end`.
struct Window {
  int first, end;
};

// Its first tasks are scans, numbered from `first_scan`. The rest each take a chunk of a key head.
struct Round {
  int number;
  Window scanned, differentiated;
  int first_scan, scans;
  int first_task, end_task;

  static SENNIT_DEVICE Round before_first(const PreciseBackwardParams& p) {
    const int chunks = total_chunks(p.scan.inputs, p.scan.table);
    return {-1, {chunks, chunks}, {}, 0, 0, 0, 0};
  }

  // Returns whether the next round has any tasks.
  SENNIT_DEVICE bool advance(const PreciseBackwardParams& p) {
    const Recurrence& in = p.scan.inputs;
    ++number, differentiated = scanned, scanned = {max(scanned.first - p.window, 0), scanned.first};
    scans = 0;
    if (scanned.end > 0) {
      const int each = in.value_heads * count_slabs(in);
      first_scan = sequence_of(in, p.scan.table, scanned.first) * each;
      scans = (sequence_of(in, p.scan.table, scanned.end - 1) + 1) * each - first_scan;
    }
    first_task = end_task, end_task += scans + (differentiated.end - differentiated.first) * in.key_heads;
    return end_task > first_task;
  }
};

struct BackwardShared {
  uint8_t of_task[kTaskBytes];
  Round round;
  int task;  // counted from the round's first; -1 once there are no more
};
static_assert(sizeof(BackwardShared) <= kPreciseSharedBytes && kPreciseThreads == kChannelThreads);

SENNIT_DEVICE int draw_task(Round& round, const PreciseBackwardParams& p) {
  Progress& progress = *p.scan.marks.progress;
  const int task = atomic_add(&progress.drawn, 1);
  while (task >= round.end_task) {
    if (!round.advance(p)) return -1;
  }
  wait_for_flag(&progress.finished, round.first_task);
  return task - round.first_task;
}

SENNIT_DEVICE StoredBlock* d_states_of(const PreciseBackwardParams& p, const Span& chunk, int head) {
  const Recurrence& in = p.scan.inputs;
  const int64_t record = int64_t(chunk.first_chunk % (2 * p.window)) * in.value_heads + head;
  return static_cast<StoredBlock*>(p.gradients.d_states) + record * (count_strips(in) * count_saved(in, true));
}

// Only one sequence crosses each end of a window.
template <class Preparer>
SENNIT_DEVICE void scan_window(const PreciseBackwardParams& p, const Round& round, int task) {
  StripWalk walk(p.scan, round.first_scan + task, warp_index() % kScanWarps, true);
  const int sequence = walk.span.sequence;
  if (walk.chunks == 0 || !is_marked(p.scan.marks, walk.in, sequence, walk.head)) return;
  StateEntry<const float> from{p.scan.first_state, sequence};
  StateEntry<float> to{p.scan.last_state, sequence};
  int first = walk.span.first_chunk, end = first + walk.chunks;
  if (end > round.scanned.end) end = round.scanned.end, from = {p.carried, round.number % 2};
  if (first < round.scanned.first) first = round.scanned.first, to = {p.carried, 1 - round.number % 2};
  walk.chunks = end - first, walk.span = some_chunks(walk.span, first, walk.chunks);
  PreciseScan<Preparer, true>{walk}.run(
      from, to, [&](const Span& chunk) { return record_of(p.tape.factors, walk.in, chunk, walk.head); },
      [&](const Span& chunk) { return d_states_of(p, chunk, walk.head); });
}

struct PreciseTrail {
  const PreciseBackwardParams& p;
  const Span& chunk;

  template <class Factors>
  SENNIT_DEVICE const Factors& factors(int head) const {
    return *reinterpret_cast<const Factors*>(record_of(p.tape.factors, p.scan.inputs, chunk, head));
  }
  SENNIT_DEVICE auto history(int head) const {
    return reinterpret_cast<const StoredBlock*>(record_of(p.tape.history, p.scan.inputs, chunk, head));
  }
  SENNIT_DEVICE auto d_states(int head) const { return d_states_of(p, chunk, head); }
  SENNIT_DEVICE int history_gap() const {
    return p.tape.history.stride / 16 -
           count_strips(p.scan.inputs) * count_saved(p.scan.inputs, false) * (kBlockBytes / 16);
  }
};

template <class Gradients>
SENNIT_DEVICE void differentiate(const PreciseBackwardParams& p, const Round& round, int task, Gradients gradients) {
  const Recurrence& in = p.scan.inputs;
  const Span chunk = chunk_span(in, p.scan.table, round.differentiated.first + task / in.key_heads);
  const int key_head = task % in.key_heads;
  if (!is_marked(p.scan.marks, in, chunk.sequence, key_head * in.group)) return;
  gradients(chunk, key_head, PreciseTrail{p, chunk});
}

template <class Scan, class Gradients>
SENNIT_DEVICE void backward(const PreciseBackwardParams& p, Scan scan, Gradients gradients) {
  if (!any_marked(p.scan.marks)) return;
  BackwardShared& shared = shared_memory<BackwardShared>();
  if (threadIdx.x == 0) shared.round = Round::before_first(p);
  for (;;) {
    if (threadIdx.x == 0) shared.task = draw_task(shared.round, p);
    sync_block();
    const int task = shuffle(shared.task, 0), scans = shuffle(shared.round.scans, 0);
    if (task < 0) return;
    if (task < scans) {
      scan(shared.round, task);
    } else {
      differentiate(p, shared.round, task - scans, gradients);
    }
    sync_block();
    if (threadIdx.x == 0) count_on_flag(&p.scan.marks.progress->finished);
  }
}

SENNIT_KERNEL(kPreciseThreads, 1) gdn_precise_backward(SENNIT_PARAMS(PreciseBackwardParams) p) {
  const auto scan = [&](const auto&... at) {
    is_wide(p.scan.inputs) ? scan_window<WideGdnPreparer>(p, at...) : scan_window<GdnPreparer>(p, at...);
  };
  backward(p, scan, [&](const auto&... at) { gdn_gradients<true, kChannelWarps>(p.gradients, at...); });
}
SENNIT_KERNEL(kPreciseThreads, 1) kda_precise_backward(SENNIT_PARAMS(PreciseBackwardParams) p) {
  const auto scan = [&](const auto&... at) { scan_window<KdaPreparer>(p, at...); };
  backward(p, scan, [&](const auto&... at) { kda_gradients(p.gradients, at...); });
}

}  // namespace sennit::delta_rule::portable
