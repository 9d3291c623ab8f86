// The warps that hold a scan's state. Each owns 16 channels, so it computes out transposed: S and x are then wgmma's
// register operands, and no warp waits for another.
#pragma once

#include "ssd/hopper/scan_shared.cuh"
#include "ssd/hopper/state.cuh"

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

// A warp's rows of a panel are contiguous, so it stores them by itself.
template <int Blocks>
SENNIT_DEVICE void save_checkpoint(PanelImage* to, Panel* staging, const Fragment (&state)[Blocks], int warp) {
  if (elect_lane()) store_wait<0>();
  sync_warp();
#pragma unroll
  for (int i = 0; i < Blocks; ++i) store(staging[i / 4], warp, i % 4, state[i]);
  fence_async_proxy();
  sync_warp();
  if (elect_lane()) {
#pragma unroll
    for (int i = 0; i < Blocks / 4; ++i) {
      bulk_store(to[i] + warp * sizeof(Panel) / 4, shared_address(staging[i].pieces[16 * warp]), sizeof(Panel) / 4);
    }
    store_commit();
  }
  sync_warp();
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

// sum = (S reader^T). `rounded` belongs to the last product until that is waited for.
template <int Slices, int Blocks>
SENNIT_DEVICE void start_reading(Block (&sum)[4], Fragment (&rounded)[Blocks], const State<Slices>& state,
                                 const Panel* reader, PanelImage* checkpoint, Panel* staging, int warp) {
#pragma unroll
  for (int part = 0; part < state.kParts; ++part) {
    const int slice = part * Blocks / 4;
    pack_all(rounded, state.parts[part]);
    if (checkpoint) save_checkpoint(checkpoint + slice, staging + slice, rounded, warp);
    begin_products(rounded);
    if (part == 0) product<kAssign>(sum, rounded, over_columns(reader[slice]));
    if (part > 0) product<kAdd>(sum, rounded, over_columns(reader[slice]));
    wgmma_commit();
    if (state.kParts > 1) end_products(sum);
  }
}

// S <- decay S + (write * x)^T writer. `weighted` belongs to the product until that is waited for.
template <int Slices>
SENNIT_DEVICE void start_writing(State<Slices>& state, Fragment (&x)[4], Fragment (&weighted)[4],
                                 const ScanStage<Slices>& stage, const ScanFactors& factors, float decay, int warp) {
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    load_transposed(x[c], stage.x, c, warp);
    const auto weights = load_columns(factors.write, c);
    Block scaled;
#pragma unroll
    for (int e = 0; e < 8; ++e) scaled[e] = element(x[c], e) * weights.at[own_column(e)];
    pack(weighted[c], scaled);
  }
  state.scale(decay);
  begin_products(weighted, state.parts[0], state.parts[state.kParts - 1]);
#pragma unroll
  for (int part = 0; part < state.kParts; ++part)
    product<kAdd>(state.parts[part], weighted, over_rows(stage.writer[2 * part]));
  wgmma_commit();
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
  float transmitted = 1.0f;
  bool restarted = false;

#pragma unroll 1
  for (int turn = 0; turn < walk.turns; ++turn) {
    const int index = turn % ScanShared<Slices>::kStages;
    ScanStage<Slices>& stage = shared.stages[index];
    const ScanFactors& factors = shared.factors[index];
    wait_for_stage(shared, turn);
    const Orders orders = factors.orders;
    if (orders.source != kCarried) {
      state.clear();
      if (orders.source != kZeros && p.initial_states) {
        state.add(p.initial_states + slab_start(p.sizes, walk, orders.source), warp, rows);
      }
      restarted = true;
    }
    transmitted *= orders.decay;

    Fragment x[4], weighted[4];
    if constexpr (Summary) {
      start_writing(state, x, weighted, stage, factors, orders.decay, warp);
      end_products(state.parts[0], state.parts[state.kParts - 1]);
    } else {
      PanelImage* checkpoint = nullptr;
      if (orders.window >= 0) {
        checkpoint =
            static_cast<PanelImage*>(p.checkpoints) + walk.place(p.sizes, p.sizes.windows, orders.window) * Slices;
      }
      Block out[4];
      Fragment rounded[state.kBlocks];
      start_reading(out, rounded, state, stage.reader, checkpoint, shared.checkpoint, warp);
      start_writing(state, x, weighted, stage, factors, orders.decay, warp);
      end_products<1>(out);
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const auto weights = load_columns(factors.read, c);
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          out[c][e] = fmaf(out[c][e], weights.at[own_column(e)], skips[own_row(e)] * element(x[c], e));
        }
      }
      mbarrier_wait(shared.scored[index], turn / ScanShared<Slices>::kStages % 2);
      begin_products(out, x);
      product<kAdd>(out, x, over_columns(stage.scores));
      wgmma_commit();
      end_products(out, state.parts[0], state.parts[state.kParts - 1]);
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        Fragment packed;
        pack(packed, out[c]);
        store_transposed(stage.x, c, warp, packed);
      }
    }
    warp_publish(shared.done[index]);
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
