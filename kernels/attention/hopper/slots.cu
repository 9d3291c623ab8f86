// The kernels before and after the backward's passes. A block takes one head of one slot of 128 padded queries.
#include "attention/hopper/mask.cuh"
#include "attention/hopper/result.cuh"
#include "primitives/grid.cuh"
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

// The first column of a warp's share of the sums. Quad i of a lane lies 8 i columns further.
SENNIT_DEVICE int first_sum_column(const SlotParams& p, int warp) { return p.sum_size == 64 ? 0 : warp / 4 * 64; }

// Writes each query's shift and delta, and zeroes what the passes add to. Eight lanes share a row.
SENNIT_KERNEL(kHelperThreads, 4) attention_hopper_prepare(SENNIT_PARAMS(SlotParams) p) {
  constexpr int kAtOnce = kHelperThreads / 8, kRounds = kSlotRows / kAtOnce;
  wait_for_previous_grid();
  release_next_grid();
  for (int i = threadIdx.x; i < p.ticket_count && blockIdx.x == 0; i += kHelperThreads) p.tickets[i] = 0;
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
  Quad* quads = reinterpret_cast<Quad*>(p.dq_sums + int64_t(slot.padded) * p.sum_size);
  for (int i = threadIdx.x; i < kSlotRows * p.sum_size / 4; i += kHelperThreads) {
    if (first_sum_column(p, i / 256 % 8) + i / 32 % 8 * 8 < p.dq.size) quads[i] = {};
  }
}

// Rounds the fused pass's sums to dq, in a dense batch. Each warp reads what the same warp of a worker added.
SENNIT_KERNEL(kHelperThreads, 4) attention_hopper_round_sums(SENNIT_PARAMS(SlotParams) p) {
  wait_for_previous_grid();
  Slot slot;
  if (!slot.find(p.batch)) return;
  const int warp = threadIdx.x / 32, size = p.sum_size, column = first_sum_column(p, warp);
  const int last = (p.dq.size - column) / 8 - 1;  // of the quads that hold sums
  if (last < 0) return;
  const int token = slot.sequence.query_at * p.batch.queries;
  const Quad* quads = reinterpret_cast<const Quad*>(p.dq_sums + int64_t(slot.padded) * size);
  for (int step = 0; step < size / 64; ++step) {
    Block sums[4];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Quad quad = quads[((step * 8 + warp) * 8 + min(i, last)) * 32 + threadIdx.x % 32];
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i / 2][i % 2 * 4 + j] = quad.at[j];
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = slot.first_row + (size == 64 ? 16 * warp : 64 * step + warp % 4 * 16) + row_of(2 * r);
      uint16_t* start = row_start(p.dq, token + row, slot.head) + column;
      p.o.dtype == kBFloat16 ? write_row<kBf16>(start, p.dq.size - column, row >= 0, sums, r, p.scale)
                             : write_row<kFp16>(start, p.dq.size - column, row >= 0, sums, r, p.scale);
    }
  }
}

}  // namespace sennit::attention::hopper
