// Before a call on a pool, one block for each sequence checks its indices and writes its passage. The many blocks of
// the call itself then read a few numbers and check nothing. After a scan, states move between the pool and the scan's
// own.
#include "primitives/grid.cuh"
#include "slots/passage.cuh"

namespace sennit::slots {

// With zeros, or with NaN in any float dtype. The block is one of `parts` that share the work.
SENNIT_DEVICE void fill_rows(const OutputRows& out, int from, int to, bool spoilt, int part, int parts) {
  if (!out.data) return;
  for (int64_t i = from * out.row_halves + int64_t{part} * kSlotThreads + threadIdx.x; i < to * out.row_halves;
       i += int64_t{parts} * kSlotThreads)
    out.data[i] = spoilt ? 0x7fff : 0;
}

// The checks read the tables one after the other, and the step before has driven them all out of L2.
SENNIT_DEVICE void prefetch_indices(const SlotRequest& r) {
  const int m = min(static_cast<int>(threadIdx.x), r.sequences - 1);
  const auto prefetch = [&](const IndexTable& table) {
    if (table.data) prefetch_line(static_cast<const uint8_t*>(table.data) + m * table.row_stride * table.bytes);
  };
  prefetch(r.sources), prefetch(r.counts), prefetch(r.lasts), prefetch(r.steps), prefetch(r.resumed);
}

SENNIT_KERNEL(kSlotThreads, 1) slots_schedule(SENNIT_PARAMS(TimetableParams) p) {
  const SlotRequest& r = p.request;
  const int n = blockIdx.x;
  prefetch_indices(r);
  const bool valid = has_valid_offsets(r, n == 0);
  const Passage own = valid ? checked_passage(r, n, true) : Passage{0, n ? 0 : r.tokens, kSpoilt, kNowhere};
  if (threadIdx.x == 0) p.table.passages[n] = own;
  if (threadIdx.x == 0 && p.cut_offsets) {
    if (n == 0) p.cut_offsets[0] = 0;
    p.cut_offsets[2 * n + 1] = own.start + own.checkpoint;
    p.cut_offsets[2 * n + 2] = valid ? own.end : 0;
  }
  if (valid) fill_rows(p.out, first_spare(r), r.tokens, false, n, gridDim.x);
  if (own.source < 0) return fill_rows(p.out, own.start, own.end, own.source == kSpoilt, 0, 1);
  for (int t = threadIdx.x; t < min(own.end - own.start, r.step_columns); t += kSlotThreads)
    p.table.steps[int64_t{n} * r.step_columns + t] = step_of(r, n, t);
}

SENNIT_DEVICE int64_t place_in(const MoveParams& p, const StateStack& stack, int entry, int64_t i) {
  const int64_t row = i / p.columns;
  return entry * stack.strides[0] + row / p.rows * stack.strides[1] + row % p.rows * stack.strides[2] +
         i % p.columns * stack.strides[3];
}

// A state for each sequence (x), in parts (y). It also fills the outputs of a sequence without a slot.
SENNIT_KERNEL(kSlotThreads, 1) slots_move(SENNIT_PARAMS(MoveParams) p) {
  constexpr int kAhead = 4;
  const int n = blockIdx.x;
  const Passage own = p.passages[n];
  if (own.source < 0) fill_rows(p.out, own.start, own.end, own.source == kSpoilt, blockIdx.y, gridDim.y);
  const int from = p.way != kFromSources ? n : own.resumed ? own.source : kNowhere;
  const int to = p.way == kToLasts ? own.last : p.way == kFromSources || own.checkpoint ? n : kNowhere;
  if (to < 0 || !p.to.data || (p.scanned && *p.scanned == 0)) return;
  const int64_t thread = blockIdx.y * kSlotThreads + threadIdx.x, threads = gridDim.y * kSlotThreads;
  if (!p.in_runs) {
    for (int64_t i = thread; i < p.elements; i += threads) {
      const float value = from < 0 ? 0.0f : load_float(p.from.data, place_in(p, p.from, from, i), p.from.dtype);
      store_float(p.to.data, place_in(p, p.to, to, i), p.to.dtype, value);
    }
    return;
  }
  for (int64_t first = 4 * thread; first < p.elements; first += 4 * kAhead * threads) {
    Run<4> raw[kAhead];
#pragma unroll
    for (int k = 0; k < kAhead; ++k) {
      const int64_t i = first + 4 * k * threads;
      if (from >= 0 && i < p.elements) raw[k].fetch(p.from.data, from * p.from.strides[0] + i, p.from.dtype);
    }
#pragma unroll
    for (int k = 0; k < kAhead; ++k) {
      const int64_t i = first + 4 * k * threads;
      float values[4];
      raw[k].unpack(values, p.from.dtype);
      if (i < p.elements) store_run(p.to.data, to * p.to.strides[0] + i, p.to.dtype, values);
    }
  }
}

}  // namespace sennit::slots
