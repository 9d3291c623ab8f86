// Carries 64 x 64 of a head's (y) state through a row, or its gradient back, in fp32 sums:
//   S <- e_last S + (w d X)^T B      dS <- e_last dS + (e dY)^T C
// Only the copies in the checkpoints are rounded.
#include "ssd/portable/steps.cuh"
#include "ssd/squares/product.cuh"

namespace sennit::ssd::portable {

template <class T, int Stages>
struct StateShared {
  Square<T> values[Stages], keys[Stages];
  Staging staging[4];
  Steps steps[2];
};

// The corner that a block's x names, and the rest of x.
SENNIT_DEVICE Corner block_corner(const ScanInputs& in, int& rest) {
  const uint32_t across = squares_across(in.state_size), down = squares_across(in.head_size);
  rest = blockIdx.x / (across * down);
  return {int(blockIdx.y), int(blockIdx.x / across % down) * kSide, int(blockIdx.x % across) * kSide};
}

template <class T>
SENNIT_DEVICE void advance(Sums& state, const Square<T>& values, const Square<T>& keys, const Steps& steps,
                           const float* weights, int count) {
  state.scale_rows(steps.whole_decay(), steps.whole_decay());
  multiply<kDown, kDown, true>(state, values.own_columns(), keys, 0, count, weights);
}

// Of each window, only the piece at the far end reaches the next. This gives those in turn, and reads the cuts ahead.
template <class T>
struct Walker {
  const WalkParams& p;
  const int batch;
  int step = 0;
  Window ahead = window_at(0);

  SENNIT_DEVICE Window window_at(int index) const {
    index = min(index, p.inputs.windows - 1);
    return Window(p.inputs, batch, p.backward ? p.inputs.windows - 1 - index : index);
  }

  // Whether the next window takes a state from the one before it.
  SENNIT_DEVICE bool carries() const {
    return !((p.backward ? ahead.cuts.ends >> (ahead.length(p.inputs) - 1) : ahead.cuts.starts >> ahead.cuts.lead) & 1);
  }

  SENNIT_DEVICE Piece<T> next() {
    const Window window = ahead;
    ahead = window_at(++step);
    const bool is_cut = !p.backward && window.cuts.starts > 1;
    return Piece<T>(p.inputs, window, is_cut ? window.piece_start(window.length(p.inputs) - 1) : window.cuts.lead);
  }
};

// The walk is the scan's one serial kernel, and with few heads its time is that of one warp's instructions for a
// window. So four warps only multiply and store, four load squares ahead of them, and two take turns to make the steps.
// All meet once for each window, when it is ready and the one before is done with.
template <class T>
struct Walk {
  static constexpr int kStages = sizeof(T) == 2 ? kNarrowWalkStages : kWideWalkStages;

  const WalkParams& p;
  const ScanInputs& in;
  const Corner at;
  Walker<T> walker;
  StateShared<T, kStages>& shared = shared_memory<StateShared<T, kStages>>();

  static SENNIT_DEVICE void meet() { sync_named(1, kWalkThreads); }

  SENNIT_DEVICE void load_squares() {
    const int group = at.head / in.group;
#pragma unroll 1
    for (int step = 0; step < in.windows + kStages - 1; ++step) {
      if (step >= kStages - 1) {
        copy_wait<kStages - 2>();
        meet();
      }
      if (step < in.windows) {
        const Piece<T> piece = walker.next();
        load(shared.values[step % kStages], piece.of_head(in, p.backward ? p.retreat.dy : in.x, at.head, at.row));
        load(shared.keys[step % kStages], piece.of_group(in, p.backward ? in.c : in.b, group, at.column));
      }
      copy_commit();
    }
    copy_wait<0>();
  }

  SENNIT_DEVICE void make_steps(int turn) {
    RawSteps raw;
    int count = 0;
#pragma unroll 1
    for (int step = -1; step < in.windows; ++step) {
      if ((step & 1) == turn) {
        if (step >= 0) raw.write(shared.steps[turn], in, count);
        walker.next();
      } else {
        const Piece<T> piece = walker.next();
        raw.fetch(in, piece, at.head);
        count = piece.count;
      }
      if (step >= 0) meet();
    }
  }

  SENNIT_DEVICE void carry_state() {
    Staging& staging = shared.staging[square_warp()];
    Sums state;
#pragma unroll 1
    for (int step = 0; step < in.windows; ++step) {
      const bool carries = walker.carries();
      const Piece<T> piece = walker.next();
      if (carries) staging.store(piece.checkpoint(in, p.backward ? p.retreat.checkpoints : in.checkpoints, at), state);
      if (carries && in.unrounded) staging.store(Piece<T>::of_states(in, in.unrounded, piece.window, at), state);
      if (p.backward ? piece.ends : piece.starts) {
        staging.start_load(p.backward ? piece.leaving(in, p.retreat, at) : piece.entering(in, at));
        copy_commit();
        copy_wait<0>();
        staging.read(state);
      }
      meet();
      const Steps& steps = shared.steps[step & 1];
      const float* weights = p.backward ? steps.entering : steps.written;
      advance(state, shared.values[step % kStages], shared.keys[step % kStages], steps, weights, piece.count);
    }
    staging.store(Piece<T>::of_states(in, p.last_states, walker.batch, at), state);
  }
};

template <class T>
SENNIT_DEVICE void walk(const WalkParams& p) {
  int batch;
  const Corner at = block_corner(p.inputs, batch);
  const int warp = shuffle(int(threadIdx.x / 32), 0);
  Walk<T> roles{p, p.inputs, at, {p, batch}};
  if (warp < 4) return roles.carry_state();
  if (warp < 8) return roles.load_squares();
  roles.make_steps(warp - 8);
}

// The state that leaves a span (x) is one step from the state that enters the piece of its last token.
template <class T>
SENNIT_DEVICE void span_state(const SpanStateParams& p) {
  const ScanInputs& in = p.inputs;
  auto& shared = shared_memory<StateShared<T, 1>>();
  Staging& staging = shared.staging[square_warp()];
  int span;
  const Corner at = block_corner(in, span);
  void* destination = p.destinations[span];
  if (!destination) return;

  // An empty span may come before the first token of its sequence.
  const int last = in.span_offsets[span + 1] - 1;
  const bool has_ids = in.span_ids.data;
  const bool unstarted =
      last < in.span_offsets[0] || (has_ids && last < in.span_offsets[span] && id_changes(in, span_at(in, last), span));
  Window window(in, 0, max(last, 0) / kSide);
  int position = max(last, 0) % kSide;
  if (position < window.cuts.lead) window = Window(in, 0, window.index - 1), position = kSide - 1;
  Piece<T> piece(in, window, window.piece_start(position));
  piece.count = last + 1 - piece.token;
  if (unstarted) {
    piece.starts = true;
    piece.entry = has_ids ? initial_entry(in, span) : 0;
  } else {
    load(shared.values[0], piece.of_head(in, in.x, at.head, at.row));
    load(shared.keys[0], piece.of_group(in, in.b, at.head / in.group, at.column));
    load_steps(shared.steps[0], in, piece, at.head);
  }
  Sums state;
  const bool is_unrounded = in.unrounded && !piece.starts;
  staging.start_load(is_unrounded ? Piece<T>::of_states(in, in.unrounded, piece.window, at) : piece.entering(in, at));
  finish_loads();
  staging.read(state);
  const Steps& steps = shared.steps[0];
  if (!unstarted) advance(state, shared.values[0], shared.keys[0], steps, steps.written, piece.count);
  staging.store(Piece<T>::of_states(in, destination, 0, at, p.dtype), state);
}

static_assert(sizeof(Steps[2]) <= kScanVectorBytes);

}  // namespace sennit::ssd::portable

using namespace sennit::ssd;
using namespace sennit::ssd::portable;

SENNIT_KERNEL(kWalkThreads, 2) ssd_portable_walk_bf16(SENNIT_PARAMS(WalkParams) p) { walk<Bf16>(p); }
SENNIT_KERNEL(kWalkThreads, 2) ssd_portable_walk_fp32(SENNIT_PARAMS(WalkParams) p) { walk<float>(p); }
SENNIT_KERNEL(kSquareThreads, 4) ssd_portable_spans_bf16(SENNIT_PARAMS(SpanStateParams) p) { span_state<Bf16>(p); }
SENNIT_KERNEL(kSquareThreads, 3) ssd_portable_spans_fp32(SENNIT_PARAMS(SpanStateParams) p) { span_state<float>(p); }
