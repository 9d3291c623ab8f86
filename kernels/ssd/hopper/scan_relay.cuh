// How the legs of a walk pass its state on, through global memory. Each warp relays its own 16 rows.
// Without summaries each piece waits for the one before it, and all use the walk's one slot. With them, slot 0 has the
// state that the first piece leaves, and slot i the summary of piece i.
#pragma once

#include "primitives/atomic.cuh"
#include "ssd/hopper/scan_legs.cuh"
#include "ssd/hopper/state.cuh"

namespace sennit::ssd::hopper {

SENNIT_DEVICE int64_t relay_place(const SsdScanParams& p, const Leg& leg, int slot, int warp) {
  return 4 * leg.place(p.sizes, p.division.summaries + 1, slot) + warp;
}

// A lane's registers lie in runs of four, beside those of the other lanes.
template <int Slices>
SENNIT_DEVICE Quad* relayed_rows(const SsdScanParams& p, int64_t place) {
  return reinterpret_cast<Quad*>(p.relay.states + place * 16 * State<Slices>::kSize) + lane_index();
}

// `share` is what is left of the state that entered the leg, or -1 if a sequence started in it.
template <int Slices>
SENNIT_DEVICE void pass_on(State<Slices>& state, float share, const SsdScanParams& p, const Leg& leg, int warp) {
  const int64_t place = relay_place(p, leg, leg.task == kSummary ? leg.piece : 0, warp);
  Quad* rows = relayed_rows<Slices>(p, place);
  state.for_quads([&](float* x, int i) { rows[32 * i] = {x[0], x[1], x[2], x[3]}; });
  if (lane_index() == 0) p.relay.shares[place] = share;
  sync_warp();
  raise_flag(p.relay.flags + place, leg.piece + 1);
}

// The state that the earlier pieces leave. `state` starts as zeros.
template <int Slices>
SENNIT_DEVICE void take_over(State<Slices>& state, const SsdScanParams& p, const Leg& leg, int warp) {
#pragma unroll 1
  for (int slot = 0; slot < min(leg.piece, p.division.summaries + 1); ++slot) {
    const int64_t place = relay_place(p, leg, slot, warp);
    wait_for_flag(p.relay.flags + place, p.division.summaries ? 1 : leg.piece);
    const float share = slot == 0 ? -1.0f : p.relay.shares[place];
    const Quad* rows = relayed_rows<Slices>(p, place);
    state.for_quads([&](float* x, int i) {
      if (i == 16) sync_warp();  // more loads at once would not find registers
      const Quad added = rows[32 * i];
#pragma unroll
      for (int e = 0; e < 4; ++e) x[e] = share < 0.0f ? added.at[e] : fmaf(x[e], share, added.at[e]);
    });
  }
  sync_warp();
}

}  // namespace sennit::ssd::hopper
