// A walk follows one slab through one row, and a leg is a piece of a walk. Blocks take legs in the order of their
// numbers, and a leg only waits for lower ones. So the blocks need not all run at once.
#pragma once

#include "ssd/hopper/params.cuh"
#include "tiles/fragment.cuh"

namespace sennit::ssd::hopper {

// A summary finds only the state that its piece would leave if none entered it.
enum Task { kScan, kSummary, kStop };

// Turns count a row's chunks in the direction of the scan.
struct Leg {
  int task, piece;
  int row, slab, head, first_channel;
  int row_turns, first_turn, turns;

  // The index of this slab among those of [batch, count, all slabs].
  SENNIT_DEVICE int64_t place(const Sizes& sizes, int count, int index) const {
    return (int64_t(row) * count + index) * (sizes.heads * sizes.slabs) + slab;
  }
};

SENNIT_DEVICE int piece_start(const Division& division, int row_turns, int piece) {
  const uint32_t whole = division.lead + kPieceLength * (division.pieces - 1);
  const uint32_t before = piece == 0 ? 0 : division.lead + kPieceLength * (piece - 1);
  return row_turns / whole * before + row_turns % whole * before / whole;
}

// The first pieces of all walks come first, then the summaries, and then the other pieces in order.
SENNIT_DEVICE Leg find_leg(const SsdScanParams& p, uint32_t number) {
  const Division& division = p.division;
  const uint32_t slabs = p.sizes.heads * p.sizes.slabs, walk = number % division.walks;
  const int wave = number / division.walks;
  Leg leg = {kStop};
  if (wave >= division.pieces + division.summaries) return leg;
  leg.task = wave > 0 && wave <= division.summaries ? kSummary : kScan;
  leg.piece = wave > division.summaries ? wave - division.summaries : wave;
  leg.row = walk / slabs, leg.slab = walk % slabs;
  leg.head = leg.slab / p.sizes.slabs, leg.first_channel = leg.slab % p.sizes.slabs * kWidth;
  leg.row_turns = p.table.counts ? shuffle(p.table.counts[leg.row], 0) : (p.sizes.tokens + kChunk - 1) / kChunk;
  leg.first_turn = piece_start(division, leg.row_turns, leg.piece);
  leg.turns = piece_start(division, leg.row_turns, leg.piece + 1) - leg.first_turn;
  return leg;
}

SENNIT_DEVICE Chunk chunk_of_row(const SsdScanParams& p, int row, int index) {
  if (p.table.chunks) return p.table.chunks[int64_t(row) * p.table.pitch + index];
  return {index * kChunk, min(p.sizes.tokens - index * kChunk, kChunk), index == 0 ? row : kCarried, -1};
}

// Backwards, the state starts again wherever the following chunk's did. Spans that cover only a few of the tokens may
// leave a leg without chunks, and then it gets an empty one.
SENNIT_DEVICE Chunk chunk_of_turn(const SsdScanParams& p, const Leg& leg, int turn_of_leg) {
  if (leg.turns == 0) return {0, 0, kCarried, -1};
  const int turn = leg.first_turn + turn_of_leg;
  if (!p.reverse) return chunk_of_row(p, leg.row, turn);
  Chunk chunk = chunk_of_row(p, leg.row, leg.row_turns - 1 - turn);
  chunk.source = turn == 0 ? leg.row : chunk_of_row(p, leg.row, leg.row_turns - turn).source;
  return chunk;
}

}  // namespace sennit::ssd::hopper
