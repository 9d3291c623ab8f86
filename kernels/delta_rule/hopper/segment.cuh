// How a sequence is divided into pieces, and its last piece into the backward's slices.
#pragma once

#include "delta_rule/hopper/params.cuh"

namespace sennit::delta_rule::hopper {

SENNIT_DEVICE int chunks_of(const Segment& segment) { return (segment.length + kChunk - 1) / kChunk; }

// Keeps at most `chunks` chunks, after the first `skipped`.
SENNIT_DEVICE void narrow(Segment& segment, int skipped, int chunks) {
  segment.begin += skipped * kChunk, segment.first_chunk += skipped;
  segment.length = min(chunks * kChunk, segment.length - skipped * kChunk);
}

// The first piece's length, in sixteenths of another's. It is scanned in the time that those take for a summary.
constexpr int kLead = 10;

// `whole` spans the sequence, has its number of pieces, and has the first piece's place in the table of cuts.
SENNIT_DEVICE Segment piece_of(const Segment& whole, int piece) {
  if (whole.pieces == 1) return whole;
  const int others = whole.pieces - 1, chunks = chunks_of(whole),
            first = max(chunks * kLead / (16 * others + kLead), 1);
  const int each = (chunks - first) / others, longer = (chunks - first) % others;
  Segment own = whole;
  own.piece = piece, own.cut += piece;
  narrow(own, piece ? first + (piece - 1) * each + min(piece - 1, longer) : 0,
         piece ? each + (piece <= longer) : first);
  return own;
}

// The backward has an SM for every piece but the last, and deals that out to them. The first slice is the longest, to
// make up for the short first piece.
struct Slices {
  int count, each, first;  // the last two in chunks

  // `last` points into the table of cuts.
  SENNIT_DEVICE explicit Slices(const Segment* last) {
    const int others = last->pieces - 1, chunks = chunks_of(*last);
    each = min(chunks_of(last[-others]), chunks) / others;
    count = each ? others : 1, first = chunks - each * (count - 1);
  }

  SENNIT_DEVICE int end(int slice) const { return first + slice * each; }
};

// What a block of the backward walks. The first `count` take the segments, except for the last pieces of cut sequences.
// The rest take their slices, each in the place of another piece in the table of cuts. No pieces means nothing to do.
SENNIT_DEVICE Segment backward_segment(const Segment* segments, int count, const Segment* cuts, int index) {
  if (index < count) {
    const Segment own = segments[index];
    return own.piece > 0 && own.piece == own.pieces - 1 ? Segment{} : own;
  }
  const int cut = index - count, slice = cuts[cut].piece, others = cuts[cut].pieces - 1;
  if (slice >= others) return {};
  const Segment* last = cuts + cut - slice + others;
  const Slices slices(last);
  if (slice >= slices.count) return {};
  Segment own = *last;
  own.cut = cut;
  narrow(own, slice ? slices.end(slice - 1) : 0, slice ? slices.each : slices.first);
  return own;
}

// Tells a scan that goes back through a piece where the slices end.
struct SliceEnds {
  int slice = -1, end = 0, each = 0;

  SliceEnds() = default;
  SENNIT_DEVICE explicit SliceEnds(const Segment* piece) {
    if (piece->piece < piece->pieces - 1) return;
    const Slices slices(piece);
    slice = slices.count - 1, end = slices.end(slice), each = slices.each;
  }

  // Calls visit(slice) if one ends with this chunk.
  template <class Visit>
  SENNIT_DEVICE void at(int chunk, Visit visit) {
    if (slice < 0 || chunk + 1 != end) return;
    visit(slice);
    --slice, end -= each;
  }
};

}  // namespace sennit::delta_rule::hopper
