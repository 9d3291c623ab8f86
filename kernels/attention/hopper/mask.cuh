// Hides the scores that a window, a causal mask or the ends of a sequence leaves out.
#pragma once

#include "attention/hopper/strip.cuh"
#include "attention/hopper/work.cuh"
#include "attention/weights.cuh"

namespace sennit::attention::hopper {

// Follows one warp's 16 rows through an item's tiles. Most tiles cost it two comparisons.
template <int Step, Side Kept>
struct Mask {
  int column;           // the tile's first
  int stride;           // to the next tile
  int lowest, highest;  // first columns of tiles that are wholly visible

  static SENNIT_DEVICE int last_seen(const Work& work, int row) {
    return Kept == kQueries ? min(row + work.high, work.seen_end - 1) : row + work.high;
  }

  SENNIT_DEVICE void start(const Work& work, int row_block) {
    const int row = work.first_row + 16 * row_block;
    const bool rising = Kept == kKeys && shuffle(work.rising, 0);
    column = shuffle(work.end - (rising ? work.tiles : 1) * Step, 0);
    stride = rising ? Step : -Step;
    lowest = shuffle(max(row + 15 + work.low, 0), 0);
    highest = shuffle(row < 0 ? -kUnbounded : last_seen(work, row) + 1 - Step, 0);
  }

  SENNIT_DEVICE void advance() { column += stride; }

  SENNIT_DEVICE void apply(Block (&scores)[Step / 16], const Work& work, int row_block) const {
    if (__builtin_expect(column >= lowest && column <= highest, 1)) return;
    const int row = work.first_row + 16 * row_block + lane_index() / 4;
    hide(scores, work, {row, row + 8});
  }

  // For a lane with these two rows. One below 0 sees nothing.
  SENNIT_DEVICE void hide(Block (&scores)[Step / 16], const Work& work, const int (&rows)[2]) const {
    const int own = column + lane_index() % 4 * 2;
    const auto offset = [](int b, int e) { return 16 * b + e / 4 * 8 + e % 2; };
    if (column > highest) {
      const int last[2] = {rows[0] < 0 ? -1 : last_seen(work, rows[0]) - own,
                           rows[1] < 0 ? -1 : last_seen(work, rows[1]) - own};
      for_elements<Step / 16>(
          [&](int b, int e) { scores[b][e] = offset(b, e) > last[own_row(e)] ? -kInfinity : scores[b][e]; });
    }
    if (column < lowest) {
      const int first[2] = {max(rows[0] + work.low, 0) - own, max(rows[1] + work.low, 0) - own};
      for_elements<Step / 16>(
          [&](int b, int e) { scores[b][e] = offset(b, e) < first[own_row(e)] ? -kInfinity : scores[b][e]; });
    }
  }
};

}  // namespace sennit::attention::hopper
