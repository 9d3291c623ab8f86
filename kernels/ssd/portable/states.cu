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
  Steps steps;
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

// Of each window, only the piece at the far end reaches the next. This is the scan's one serial kernel, so it loads a
// window ahead, and reads the cuts two ahead.
template <class T>
SENNIT_DEVICE void walk(const WalkParams& p) {
  const ScanInputs& in = p.inputs;
  auto& shared = shared_memory<StateShared<T, 2>>();
  Staging& staging = shared.staging[square_warp()];
  int batch;
  const Corner at = block_corner(in, batch);
  const int group = at.head / in.group;

  const auto window_at = [&](int step) {
    step = min(step, in.windows - 1);
    return Window(in, batch, p.backward ? in.windows - 1 - step : step);
  };
  const auto far_piece = [&](const Window& window) {
    return Piece<T>(in, window, p.backward ? 0 : window.piece_start(window.length(in) - 1));
  };
  RawSteps raw;
  const auto start_loads = [&](const Piece<T>& piece, int stage) {
    load(shared.values[stage], piece.of_head(in, p.backward ? p.retreat.dy : in.x, at.head, at.row));
    load(shared.keys[stage], piece.of_group(in, p.backward ? in.c : in.b, group, at.column));
    if (threadIdx.x < 32) raw.fetch(in, piece, at.head);
  };

  Window window = window_at(0), ahead = window_at(1);
  Piece<T> piece = far_piece(window);
  Sums state;
  start_loads(piece, 0);
  copy_commit();
#pragma unroll 1
  for (int step = 0; step < in.windows; ++step) {
    const bool carries = !(p.backward ? window.cuts.ends >> (window.length(in) - 1) & 1 : window.cuts.starts & 1);
    const RawSteps own = raw;
    const Piece<T> next = far_piece(ahead);
    window = ahead;
    ahead = window_at(step + 2);
    if (step + 1 < in.windows) start_loads(next, ~step & 1);
    copy_commit();

    if (threadIdx.x < 32) own.write(shared.steps, in, piece.count);
    if (carries) staging.store(piece.checkpoint(in, p.backward ? p.retreat.checkpoints : in.checkpoints, at), state);
    if (p.backward ? piece.ends : piece.starts) {
      staging.load(state, p.backward ? piece.leaving(in, p.retreat, at) : piece.entering(in, at));
    }
    copy_wait<1>();
    sync_block();
    const float* weights = p.backward ? shared.steps.entering : shared.steps.written;
    advance(state, shared.values[step & 1], shared.keys[step & 1], shared.steps, weights, piece.count);
    sync_block();
    piece = next;
  }
  copy_wait<0>();
  staging.store(Piece<T>::of_states(in, p.last_states, batch, at), state);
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
  const bool unstarted = last < in.span_offsets[0] || (has_ids && last < in.span_offsets[span] &&
                                                       span_id(in, span_at(in, last)) != span_id(in, span));
  const Window window(in, 0, max(last, 0) / kSide);
  Piece<T> piece(in, window, window.piece_start(max(last, 0) % kSide));
  piece.count = last + 1 - piece.token;
  if (unstarted) {
    piece.starts = true;
    piece.entry = has_ids ? initial_entry(in, span) : 0;
  } else {
    load(shared.values[0], piece.of_head(in, in.x, at.head, at.row));
    load(shared.keys[0], piece.of_group(in, in.b, at.head / in.group, at.column));
    load_steps(shared.steps, in, piece, at.head);
  }
  Sums state;
  staging.load(state, piece.entering(in, at));
  finish_loads();
  if (!unstarted) advance(state, shared.values[0], shared.keys[0], shared.steps, shared.steps.written, piece.count);
  staging.store(Piece<T>::of_states(in, destination, 0, at, p.dtype), state);
}

static_assert(sizeof(Steps) <= kScanVectorBytes);

}  // namespace sennit::ssd::portable

using namespace sennit::ssd;
using namespace sennit::ssd::portable;

SENNIT_KERNEL(kSquareThreads, 3) ssd_portable_walk_bf16(SENNIT_PARAMS(WalkParams) p) { walk<Bf16>(p); }
SENNIT_KERNEL(kSquareThreads, 2) ssd_portable_walk_fp32(SENNIT_PARAMS(WalkParams) p) { walk<float>(p); }
SENNIT_KERNEL(kSquareThreads, 4) ssd_portable_spans_bf16(SENNIT_PARAMS(SpanStateParams) p) { span_state<Bf16>(p); }
SENNIT_KERNEL(kSquareThreads, 3) ssd_portable_spans_fp32(SENNIT_PARAMS(SpanStateParams) p) { span_state<float>(p); }
