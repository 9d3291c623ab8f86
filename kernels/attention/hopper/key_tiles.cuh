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

// Which is 0 for keys and 1 for values. A whole warp calls, and each lane takes a box of the tile from `first_key` on.
// The strip gets `panels` panels, from `first_panel` on. `wait` returns its barrier once it is free.
template <int Which, Format F, int Step, int Columns, class Wait>
SENNIT_DEVICE void load_key_tile(Strip<F, Step, Columns>& strip, const PassParams& p, const Work& work, int first_key,
                                 int first_panel, int panels, Wait wait) {
  const int box = p.places.box_rows;
  const Steps& steps = p.places.steps[Which];
  Mbarrier* full = nullptr;
#pragma unroll 1
  for (int round = 0; round < Step; round += 32 * box) {
    const int row = round + lane_index() * box, key = first_key + row;
    // A page that the window has left may be anything too.
    int wanted = row < Step && key + box > work.seen_begin ? min(work.seen_end - key, box) : 0, offset = 0;
    if (wanted > 0) {
      const cache::Place place = cache::place_of(p.places.slots, work.walked_at, work.first_slot + key);
      if (cache::is_valid(p.places.slots, place.entry)) {
        offset = place.entry * steps.entry + (place.slot + wanted) * steps.token + work.walked_head * steps.head;
      } else {
        wanted = 0;
      }
    }
    if (round == 0) {
      sync_warp();
      full = &wait();
      if (elect_lane()) mbarrier_arrive_expecting(*full, panels * sizeof strip.panels[0]);
    }
#pragma unroll 1
    for (int panel = 0; panel < panels && row < Step; ++panel) {
      tma_load(strip.address(panel, row), p.walked[Which], kPanelColumns * (first_panel + panel),
               kMapRows - max(wanted, 0), kMapRows, offset, *full);
    }
  }
  sync_warp();
}

}  // namespace sennit::attention::hopper
