// Lays the open chunks and the new tokens of a pass end to end, for a chunked scan.
#include "decoder/batch/rows.cuh"
#include "decoder/open/params.cuh"
#include "tiles/lanes.cuh"

namespace sennit::decoder {

// A part of a sequence's window, whose first `held` tokens are in the pool.
struct WindowPart {
  int held = 0;
  int first = 0;
  int end = 0;

  SENNIT_DEVICE WindowPart(const OpenParams& p, int sequence) {
    if (sequence >= p.rows.count || p.rows.slots[sequence] < 0) return;
    held = (p.rows.lengths[sequence] - p.rows.starts[sequence]) % kOpenTokens;
    const int all = held + p.rows.ends[sequence] - p.rows.lengths[sequence], edge = all - all % kOpenTokens;
    first = p.part == kPartOpen ? edge : 0;
    end = p.part == kPartClosed ? edge : all;
  }
};

// One warp.
SENNIT_KERNEL(32, 1) decoder_open_offsets(SENNIT_PARAMS(OpenParams) p) {
  for (int first = 0, total = 0; first <= p.rows.count; first += 32) {
    const WindowPart part(p, first + threadIdx.x);
    const int before = total + sum_before_lane(part.end - part.first);
    if (first + threadIdx.x <= p.rows.count) p.offsets[first + threadIdx.x] = before;
    total = shuffle(before + part.end - part.first, 31);
  }
}

template <class Unit>
SENNIT_DEVICE void copy_row(uint16_t* to, const uint16_t* from, int width) {
  for (int i = threadIdx.x; i < width / int(sizeof(Unit) / 2); i += kRowThreads)
    reinterpret_cast<Unit*>(to)[i] = from ? reinterpret_cast<const Unit*>(from)[i] : Unit{};
}

// Block (sequence, slice, tensor) moves every so many rows. A row that is padding picks zeros.
SENNIT_KERNEL(kRowThreads, 1) decoder_open_move(SENNIT_PARAMS(OpenParams) p) {
  const OpenRows& of = p.tensors[blockIdx.z];
  const int sequence = blockIdx.x, slot = p.rows.slots[sequence], token = first_token(p.rows, sequence);
  const auto copy = [&](uint16_t* to, const uint16_t* from) {
    of.in_pieces ? copy_row<Piece>(to, from, of.width) : copy_row<uint16_t>(to, from, of.width);
  };
  if (slot < 0 && p.movement == kMovePick && blockIdx.y == 0) copy(of.fresh + token * of.pitch, nullptr);
  const WindowPart part(p, sequence);
  const int first = p.movement == kMoveGather ? part.first : max(part.first, part.held);
  for (int at = first + blockIdx.y; at < part.end; at += gridDim.y) {
    uint16_t* const fresh = of.fresh + (token + at - part.held) * of.pitch;
    uint16_t* const pooled = of.pool + slot * of.slot_pitch + at % kOpenTokens * int64_t{of.width};
    if (p.movement == kMoveKeep) {
      copy(pooled, fresh);
      continue;
    }
    uint16_t* const packed = of.packed + int64_t{p.offsets[sequence] + at - part.first} * of.width;
    p.movement == kMovePick ? copy(fresh, packed) : copy(packed, at < part.held ? pooled : fresh);
  }
}

}  // namespace sennit::decoder
