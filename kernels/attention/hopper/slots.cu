// The kernels before and after the backward's passes. A block takes one head of one slot of 128 padded queries.
#include "attention/hopper/mask.cuh"
#include "attention/hopper/result.cuh"
#include "primitives/vote.cuh"
#include "tiles/activations.cuh"
#include "tiles/runs.cuh"

namespace sennit::attention::hopper {

struct Slot {
  Sequence sequence;
  int head, first_row;
  int padded;  // the first row's index

  // Returns false in a block past the last slot.
  SENNIT_DEVICE bool find(const Batch& batch) {
    const int tile = blockIdx.x / batch.heads;
    if (batch.table.entries && tile >= *batch.table.count) return false;
    sequence = batch.table.entries ? batch.table.entries[tile]
                                   : dense_sequence(batch, tile / tiles_of(batch.queries, kSlotRows));
    head = blockIdx.x % batch.heads;
    first_row = sequence.queries - kSlotRows * (tiles_of(sequence.queries, kSlotRows) - (tile - sequence.first_tile));
    padded = padded_index(batch, sequence, head) + first_row;
    return true;
  }
};

using Piece = Vector<uint32_t, 4>;

template <Format F>
SENNIT_DEVICE float add_products(float sum, const Piece& x, const Piece& y) {
#pragma unroll
  for (int i = 0; i < 8; ++i) sum = fmaf(unpack_half<F>(x.at[i / 2], i % 2), unpack_half<F>(y.at[i / 2], i % 2), sum);
  return sum;
}

// Writes each query's shift and delta, and zeroes what the passes add to. Eight lanes share a row.
SENNIT_KERNEL(kHelperThreads, 4) attention_hopper_prepare(SENNIT_PARAMS(SlotParams) p) {
  constexpr int kAtOnce = kHelperThreads / 8, kRounds = kSlotRows / kAtOnce;
  if (blockIdx.x == 0 && threadIdx.x < 2) p.tickets[threadIdx.x] = 0;
  Slot slot;
  if (threadIdx.x == 0) p.large_shifts[blockIdx.x] = 0;
  if (!slot.find(p.batch)) return;
  const bool packed = p.batch.table.entries;
  const int at = slot.sequence.query_at, own = threadIdx.x / 8;
  const auto piece = [&](const TokenRows& rows, int round, int column) {
    const int row = max(slot.first_row + own + kAtOnce * round, 0);
    const int64_t index = row_index(rows, packed ? 0 : at, packed ? at + row : row, slot.head);
    return *reinterpret_cast<const Piece*>(static_cast<const uint16_t*>(rows.data) + index + column);
  };

  float shift = kInfinity;
  if (threadIdx.x < kSlotRows) {
    const int row = slot.first_row + threadIdx.x;
    if (row >= 0) shift = shift_of_lse(p.lse[lse_index(p.batch, slot.sequence, slot.head) + row]);
    p.shifts[slot.padded + column_slot(threadIdx.x)] = shift;
  }
  float sums[kRounds] = {};
  for (int column = threadIdx.x % 8 * 8; column < p.value_size; column += 64) {
    Piece o[kRounds], d_o[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) o[i] = piece(p.o, i, column), d_o[i] = piece(p.d_o, i, column);
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      sums[i] = p.o.dtype == kBFloat16 ? add_products<kBf16>(sums[i], o[i], d_o[i])
                                       : add_products<kFp16>(sums[i], o[i], d_o[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int row = own + kAtOnce * i;
    const float delta = sum_lanes<1, 8>(sums[i]);
    if (threadIdx.x % 8 == 0) p.deltas[slot.padded + column_slot(row)] = slot.first_row + row < 0 ? 0.0f : delta;
  }

  if (any_in_block(needs_bound(shift)) && threadIdx.x == 0) p.large_shifts[blockIdx.x] = 1;

  if (!p.dq_sums) return;
  Quad* quads = reinterpret_cast<Quad*>(p.dq_sums + int64_t(slot.padded) * p.value_size);
  for (int i = threadIdx.x; i < kSlotRows * p.value_size / 4; i += kHelperThreads) quads[i] = {};
}

// Rounds the fused pass's sums to dq, in a dense batch. Each warp reads what the same warp of a worker added.
SENNIT_KERNEL(kHelperThreads, 4) attention_hopper_round_sums(SENNIT_PARAMS(SlotParams) p) {
  Slot slot;
  if (!slot.find(p.batch)) return;
  const int warp = threadIdx.x / 32, size = p.value_size, heads = p.batch.heads;
  const int token = slot.sequence.query_at * p.batch.queries;
  const Quad* quads = reinterpret_cast<const Quad*>(p.dq_sums + int64_t(slot.padded) * size);
  for (int step = 0; step < size / 64; ++step) {
    Block sums[4];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Quad quad = quads[((step * 8 + warp) * 8 + i) * 32 + threadIdx.x % 32];
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i / 2][i % 2 * 4 + j] = quad.at[j];
    }
    const int row = slot.first_row + (size == 64 ? 16 * warp : 64 * step + warp % 4 * 16);
    uint16_t* first = p.dq + int64_t((token + row) * heads + slot.head) * size + (size == 64 ? 0 : warp / 4 * 64);
    p.o.dtype == kBFloat16 ? write_rows<kBf16>(first, heads * size, -row, sums, {p.scale, p.scale})
                           : write_rows<kFp16>(first, heads * size, -row, sums, {p.scale, p.scale});
  }
}

}  // namespace sennit::attention::hopper
