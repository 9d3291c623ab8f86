// Loads a forward's keys or values, from a batch, a cache or its pages.
//
// A tile may pass its sequence's end, where memory holds anything, and 0 times NaN is NaN. The copy engine brings zeros
// only for rows outside its map, so a box is placed with its last wanted row on the map's last:
//   the map's dimensions      columns   kMapRows rows   kMapRows + 1     the offset
//   their strides             1         a token         2^34 - a token   what divides all of the tensor's
//   a box of n wanted rows    any       kMapRows - n    kMapRows         that of the row after them
// The two in the middle add up to 2^64 less n tokens.
#pragma once

#include "attention/hopper/strip.cuh"
#include "attention/hopper/work.cuh"
#include "primitives/barrier.cuh"
#include "primitives/tma.cuh"

namespace sennit::attention::hopper {

// Which is 0 for keys and 1 for values. A whole warp calls it for the tile from `first_key` on, and in a paged cache
// each lane takes a box. The strip gets `panels` panels, from `first_panel` on. `wait` returns its barrier once it is
// free.
template <int Which, Format F, int Step, int Columns, class Wait>
SENNIT_DEVICE void load_key_tile(Strip<F, Step, Columns>& strip, const PassParams& p, const Work& work, int first_key,
                                 int first_panel, int panels, Wait wait) {
  const cache::CacheSlots& slots = p.places.slots;
  const int box = p.places.box_rows, bytes = panels * sizeof strip.panels[0];
  const auto offset_of = [&](cache::Place place, int wanted) {
    const Steps& steps = p.places.steps[Which];
    return wanted > 0 ? place.entry * steps.entry + (place.slot + wanted) * steps.token + work.walked_head * steps.head
                      : 0;
  };
  const auto load = [&](int row, int wanted, int offset, Mbarrier& full) {
#pragma unroll
    for (int panel = 0; panel < strip.kPanels; ++panel) {
      if (panel >= panels) break;
      const int column = kPanelColumns * (first_panel + panel);
      tma_load(strip.address(panel, row), p.walked[Which], column, kMapRows - wanted, kMapRows, offset, full);
    }
  };
  if (!slots.block_table) {
    const int wanted = min(work.seen_end - first_key, Step);
    const int offset = offset_of({work.walked_at, work.first_slot + first_key}, wanted);
    Mbarrier& full = wait();
    if (elect_lane()) mbarrier_arrive_expecting(full, bytes), load(0, wanted, offset, full);
    return;
  }

  Mbarrier* full = nullptr;
#pragma unroll 1
  for (int round = 0; round < Step; round += 32 * box) {
    const int row = round + lane_index() * box, key = first_key + row;
    // A page that the window has left may be anything too.
    const bool is_seen = row < Step && key + box > work.seen_begin && key < work.seen_end;
    const cache::Place place = is_seen ? cache::place_of(slots, work.walked_at, key) : cache::Place{-1, 0};
    const int wanted = cache::is_valid(slots, place.entry) ? min(work.seen_end - key, box) : 0;
    const int offset = offset_of(place, wanted);
    if (round == 0) {
      sync_warp();
      full = &wait();
      if (elect_lane()) mbarrier_arrive_expecting(*full, bytes);
    }
    if (row < Step) load(row, wanted, offset, *full);
  }
  sync_warp();
}

}  // namespace sennit::attention::hopper
