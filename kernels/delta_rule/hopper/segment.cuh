// How a sequence is divided into pieces.
#pragma once

#include "delta_rule/hopper/params.cuh"

namespace sennit::delta_rule::hopper {

// `whole` spans the sequence, has its number of pieces, and has the first piece's place in the table of cuts.
SENNIT_DEVICE Segment piece_of(const Segment& whole, int piece) {
  const int chunks = (whole.length + kChunk - 1) / kChunk, each = chunks / whole.pieces, longer = chunks % whole.pieces;
  const int skipped = piece * each + min(piece, longer);
  Segment own = whole;
  own.begin += skipped * kChunk, own.first_chunk += skipped, own.piece = piece, own.cut += piece;
  own.length = min((each + (piece < longer)) * kChunk, whole.length - skipped * kChunk);
  return own;
}

}  // namespace sennit::delta_rule::hopper
