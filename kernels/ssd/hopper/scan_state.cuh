// The warps that hold a scan's state: where it starts, its way through the chunks, and where it is stored.
#pragma once

#include "ssd/hopper/scan_chunk.cuh"

namespace sennit::ssd::hopper {

// Where the slab begins in the caller's state number `index`.
SENNIT_DEVICE int64_t slab_start(const Sizes& sizes, const Walk& walk, int index) {
  return ((int64_t(index) * sizes.heads + walk.head) * sizes.head_size + walk.first_channel) * (sizes.slices * kWidth);
}

// The state that the earlier pieces leave.
template <int Slices>
SENNIT_DEVICE void join_summaries(State<Slices>& state, const SsdScanParams& p, const Walk& walk, int warp) {
#pragma unroll 1
  for (int piece = 0; piece < walk.piece; ++piece) {
    const int64_t place = walk.place(p.sizes, p.pieces, piece);
    const float share = p.transmitted[place];
    state.change([=](float& x) { x = share < 0.0f ? 0.0f : x * share; });
    state.add(p.summaries + place * kWidth * state.kSize, warp, kWidth);
  }
}

template <int Slices>
SENNIT_DEVICE void end_span(State<Slices>& state, const SsdScanParams& p, const Walk& walk, int span, int warp) {
  void* to = reinterpret_cast<void*>(p.destinations[span]);
  if (!to) return;
  const int64_t start = slab_start(p.sizes, walk, 0);
  const int rows = p.sizes.head_size - walk.first_channel;
  if (p.destination_dtype == kFloat32) state.template store<kFloat32>(to, start, warp, rows);
  if (p.destination_dtype == kFloat16) state.template store<kFloat16>(to, start, warp, rows);
  if (p.destination_dtype == kBFloat16) state.template store<kBFloat16>(to, start, warp, rows);
}

template <bool Summary, int Slices>
SENNIT_DEVICE void run_state(ScanShared<Slices>& shared, const SsdScanParams& p, const Walk& walk, int warp) {
  const int rows = p.sizes.head_size - walk.first_channel;
  float skips[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int channel = min(walk.first_channel + 16 * warp + row_of(2 * half), p.sizes.head_size - 1);
    skips[half] = load_or_zero(p.d, p.d_per_channel ? walk.head * p.sizes.head_size + channel : walk.head);
  }
  State<Slices> state;
  state.clear();
  if (!Summary) join_summaries(state, p, walk, warp);
  PanelImage* checkpoints = static_cast<PanelImage*>(p.checkpoints) + walk.place(p.sizes, p.sizes.windows, 0) * Slices;
  const int64_t window_pitch = p.sizes.heads * p.sizes.slabs * Slices;
  float transmitted = 1.0f;
  bool restarted = false;

#pragma unroll 1
  for (int turn = 0; turn < walk.turns; ++turn) {
    const int index = turn % ScanShared<Slices>::kStages;
    wait_for_stage(shared, turn);
    const Orders orders = shared.factors[index].orders;
    if (orders.source != kCarried) {
      state.clear();
      if (orders.source != kZeros && p.initial_states) {
        state.add(p.initial_states + slab_start(p.sizes, walk, orders.source), warp, rows);
      }
      restarted = true;
    }
    transmitted *= orders.decay;

    if constexpr (Summary) {
      summarize_chunk(state, shared.stages[index], shared.factors[index], orders.decay, warp);
    } else {
      PanelImage* checkpoint = orders.window < 0 ? nullptr : checkpoints + orders.window * window_pitch;
      scan_chunk(state, shared, turn, orders.decay, skips, checkpoint, warp);
    }
    warp_arrive(shared.done[index]);
    if (!Summary && orders.span >= 0) end_span(state, p, walk, orders.span, warp);
  }

  if (Summary) {
    const int64_t place = walk.place(p.sizes, p.pieces, walk.piece);
    state.template store<kFloat32>(p.summaries, place * kWidth * state.kSize, warp, kWidth);
    if (warp == 0 && lane_index() == 0) p.transmitted[place] = restarted ? -1.0f : transmitted;
  } else if (p.final_states && walk.piece == p.pieces - 1) {
    state.template store<kFloat32>(p.final_states, slab_start(p.sizes, walk, walk.row), warp, rows);
  }
  store_wait<0>();
}

}  // namespace sennit::ssd::hopper
