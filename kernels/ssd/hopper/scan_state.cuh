// The warps that hold a scan's state: where it starts, its way through the chunks, and where it is stored. Each owns 16
// channels, so that no warp waits for another.
#pragma once

#include "ssd/hopper/scan_relay.cuh"
#include "ssd/hopper/scan_shared.cuh"

namespace sennit::ssd::hopper {

// Where the slab begins in the caller's state number `index`.
SENNIT_DEVICE int64_t slab_start(const Sizes& sizes, const Leg& leg, int index) {
  return ((int64_t(index) * sizes.heads + leg.head) * sizes.head_size + leg.first_channel) * (sizes.slices * kWidth);
}

template <int Slices>
SENNIT_DEVICE void end_span(State<Slices>& state, const SsdScanParams& p, const Leg& leg, int span, int warp) {
  void* to = reinterpret_cast<void*>(p.destinations[span]);
  if (!to) return;
  const int64_t start = slab_start(p.sizes, leg, 0);
  const int rows = p.sizes.head_size - leg.first_channel;
  if (p.destination_dtype == kFloat32) state.template store<kFloat32>(to, start, warp, rows);
  if (p.destination_dtype == kFloat16) state.template store<kFloat16>(to, start, warp, rows);
  if (p.destination_dtype == kBFloat16) state.template store<kBFloat16>(to, start, warp, rows);
}

// Gives the rounded state to the warps that find out. The same bytes are the checkpoint, and a warp's rows of a panel
// are contiguous, so it stores them by itself.
template <int Slices>
SENNIT_DEVICE void offer_state(const State<Slices>& state, ScanShared<Slices>& shared, int side, int parity,
                               const SsdScanParams& p, const Leg& leg, int window, int warp) {
  store_wait<1>();
  mbarrier_wait(shared.taken[side], parity ^ 1);
  sync_warp();
#pragma unroll
  for (int i = 0; i < 4 * Slices; ++i) {
    Fragment rounded;
    pack(rounded, state.parts[i / state.kBlocks][i % state.kBlocks]);
    store(shared.states[side][i / 4], warp, i % 4, rounded);
  }
  warp_publish(shared.offered[side]);
  if (window >= 0 && elect_lane()) {
    PanelImage* to = static_cast<PanelImage*>(p.checkpoints) + leg.place(p.sizes, p.sizes.windows, window) * Slices;
#pragma unroll
    for (int i = 0; i < Slices; ++i) {
      const uint32_t rows = shared_address(shared.states[side][i].pieces[16 * warp]);
      bulk_store(to[i] + warp * sizeof(Panel) / 4, rows, sizeof(Panel) / 4);
    }
  }
  sync_warp();
  store_commit();
}

// write * x, with channels as rows.
template <int Slices>
SENNIT_DEVICE void weigh_inputs(Fragment (&weighted)[4], const ScanStage<Slices>& stage, const ScanFactors& factors,
                                int warp) {
  Block scaled[4];
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    Fragment x;
    load_transposed(x, stage.x, c, warp);
    const auto writes = load_columns(factors.write, c);
#pragma unroll
    for (int e = 0; e < 8; ++e) scaled[c][e] = element(x, e) * writes.at[own_column(e)];
  }
  pack_all(weighted, scaled);
}

// S <- decay S + weighted^T writer
template <int Slices>
SENNIT_DEVICE void update(State<Slices>& state, Fragment (&weighted)[4], const ScanStage<Slices>& stage, float decay) {
  state.scale(decay);
  begin_products(weighted, state.parts[0], state.parts[state.kParts - 1]);
#pragma unroll
  for (int part = 0; part < state.kParts; ++part) {
    product<kAdd>(state.parts[part], weighted, over_rows(stage.writer[2 * part]));
  }
  wgmma_commit();
  end_products(state.parts[0], state.parts[state.kParts - 1]);
}

// Where a block's state warps are: their next turn, and in bit i the parity of their next offer to side i.
struct Progress {
  uint32_t turn, parities;
};

// Returns what is left of the state that entered, or -1 if a sequence started.
template <Task What, int Slices>
SENNIT_DEVICE float walk_leg(State<Slices>& state, ScanShared<Slices>& shared, Progress& at, const SsdScanParams& p,
                             const Leg& leg, int warp) {
  float share = 1.0f;
  bool restarted = false;
#pragma unroll 1
  for (const uint32_t end = at.turn + max(leg.turns, 1); at.turn != end; ++at.turn) {
    const int index = at.turn % shared.kStages, side = at.turn % 2;
    wait_for_stage(shared, at.turn);
    const Orders orders = shared.factors[index].orders;
    if (orders.source != kCarried) {
      state.clear();
      if (orders.source != kZeros && p.initial_states) {
        const float* from = p.initial_states + slab_start(p.sizes, leg, orders.source);
        state.add(from, warp, p.sizes.head_size - leg.first_channel);
      }
      restarted = true;
    }
    share *= orders.decay;

    if (What == kScan) {
      offer_state(state, shared, side, at.parities >> side & 1, p, leg, orders.window, warp);
      at.parities ^= 1 << side;
    }
    Fragment weighted[4];
    weigh_inputs(weighted, shared.stages[index], shared.factors[index], warp);
    update(state, weighted, shared.stages[index], orders.decay);
    warp_arrive(shared.done[index]);
    if (What == kScan && orders.span >= 0) end_span(state, p, leg, orders.span, warp);
  }
  return restarted ? -1.0f : share;
}

template <int Slices>
SENNIT_DEVICE void run_state(ScanShared<Slices>& shared, const SsdScanParams& p, int warp) {
  Progress at = {};
#pragma unroll 1
  for (;;) {
    mbarrier_wait(shared.ready[at.turn % shared.kStages], at.turn / shared.kStages % 2);
    Leg leg = shared.factors[at.turn % shared.kStages].leg;
    leg.task = shuffle(leg.task, 0), leg.turns = shuffle(leg.turns, 0);
    if (leg.task == kStop) return;

    State<Slices> state;
    state.clear();
    float share = -1.0f;
    if (leg.task == kSummary) {
      share = walk_leg<kSummary>(state, shared, at, p, leg, warp);
    } else {
      take_over(state, p, leg, warp);
      walk_leg<kScan>(state, shared, at, p, leg, warp);
    }
    if (leg.piece == p.division.pieces - 1) {
      const int rows = p.sizes.head_size - leg.first_channel;
      if (p.final_states) state.template store<kFloat32>(p.final_states, slab_start(p.sizes, leg, leg.row), warp, rows);
    } else if (leg.task == kSummary || leg.piece == 0 || p.division.summaries == 0) {
      pass_on(state, share, p, leg, warp);
    }
    store_wait<0>();
  }
}

}  // namespace sennit::ssd::hopper
