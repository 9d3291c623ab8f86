// The tiles of a grouped product, by number. An expert's tiles follow each other, so that they run at the same time and
// its weight leaves memory once.
#pragma once

#include "experts/params.cuh"
#include "tiles/fragment.cuh"

namespace sennit::experts {

// A large expert is walked in bands of so many tiles of rows, which keep both factors in the L2 cache.
constexpr int kBandTiles = 16;

struct Job {
  int expert;
  int first;   // the first sorted row that it reads
  int rows;    // how many; negative past the last tile
  int top;     // the tile's first row in the result, or in the expert's own result
  int across;  // which tile of columns it is
};

// Tile number `own` of the expert whose rows are these.
SENNIT_DEVICE Job tile_of_rows(const GroupedProduct& p, int expert, int start, int end, int own) {
  const int band = own / (kBandTiles * p.column_tiles) * kBandTiles, rest = own - band * p.column_tiles;
  const int height = min(kBandTiles, (end - start + kTileRows - 1) / kTileRows - band);
  if (rest >= height * p.column_tiles) return {0, 0, -1, 0, 0};
  const int first = start + (band + rest % height) * kTileRows;
  return {expert, first, min(kTileRows, end - first), first, rest / height};
}

// A whole warp calls this.
SENNIT_DEVICE Job find_job(const GroupedProduct& p, int form, int ticket) {
  const Schedule& schedule = p.schedule;
  if (form == kOverRows) {
    const int each = (p.a_width + kTileRows - 1) / kTileRows * p.column_tiles;
    const int expert = ticket / each, own = ticket % each;
    if (expert >= schedule.experts) return {0, 0, -1, 0, 0};
    const int first = schedule.starts[expert], rows = schedule.starts[expert + 1] - first;
    return {expert, first, rows, own / p.column_tiles * kTileRows, own % p.column_tiles};
  }
  const int tile = ticket / p.column_tiles;
  int expert = 0;
#pragma unroll 8
  for (int i = lane_index(); i < schedule.experts; i += 32) expert += schedule.tile_starts[i + 1] <= tile;
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) expert += shuffle_xor(expert, bit);
  if (expert == schedule.experts) return {0, 0, -1, 0, 0};
  const int own = ticket - schedule.tile_starts[expert] * p.column_tiles;
  return tile_of_rows(p, expert, schedule.starts[expert], schedule.starts[expert + 1], own);
}

}  // namespace sennit::experts
