// Hides the scores that a window, a causal mask or the start of a sequence leaves out.
#pragma once

#include "attention/hopper/strip.cuh"
#include "attention/hopper/work.cuh"
#include "attention/weights.cuh"

namespace sennit::attention::hopper {

constexpr float kInfinity = __builtin_huge_valf();

// Follows one warp's 16 rows through an item's tiles. Most tiles cost it two comparisons.
template <int Step, Side Kept>
struct Mask {
  int column;           // the tile's first
  int stride;           // to the next tile
  int lowest, highest;  // first columns of tiles that are wholly visible

  SENNIT_DEVICE void start(const Work& work, int row_block) {
    const int row = work.first_row + 16 * row_block;
    const bool rising = Kept == kKeys && shuffle(work.rising, 0);
    column = shuffle(work.end - (rising ? work.tiles : 1) * Step, 0);
    stride = rising ? Step : -Step;
    lowest = shuffle(max(row + 15 + work.low, 0), 0);
    highest = shuffle(row < 0 ? -kUnbounded : row + work.high + 1 - Step, 0);
  }

  SENNIT_DEVICE void advance() { column += stride; }

  SENNIT_DEVICE void apply(Block (&scores)[Step / 16], const Work& work, int row_block) const {
    if (__builtin_expect(column >= lowest && column <= highest, 1)) return;
    const int lane = lane_index(), row = work.first_row + 16 * row_block + lane / 4, own = column + lane % 4 * 2;
    const auto offset = [](int b, int e) { return 16 * b + e / 4 * 8 + e % 2; };
    if (column > highest) {
      const int last[2] = {row < 0 ? -1 : row + work.high - own, row + 8 < 0 ? -1 : row + 8 + work.high - own};
      for_elements<Step / 16>(
          [&](int b, int e) { scores[b][e] = offset(b, e) > last[own_row(e)] ? -kInfinity : scores[b][e]; });
    }
    if (column < lowest) {
      const int first[2] = {max(row + work.low, 0) - own, max(row + 8 + work.low, 0) - own};
      for_elements<Step / 16>(
          [&](int b, int e) { scores[b][e] = offset(b, e) < first[own_row(e)] ? -kInfinity : scores[b][e]; });
    }
  }
};

}  // namespace sennit::attention::hopper
