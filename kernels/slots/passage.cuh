// Works out and checks a sequence's passage. `ops/slots/host.rs` is the twin for the CPU.
#pragma once

#include "faults/checks.cuh"
#include "slots/params.cuh"

namespace sennit::slots {

SENNIT_DEVICE int64_t entry_of(const IndexTable& table, int row, int column, int64_t otherwise) {
  if (!table.data) return otherwise;
  const int64_t at = row * table.row_stride + column * table.column_stride;
  if (table.bytes == 1) return static_cast<const uint8_t*>(table.data)[at];
  return load_index(table.data, at, table.bytes == 4 ? kInt32 : kInt64);
}

SENNIT_DEVICE int64_t slot_in(const SlotRequest& r, const IndexTable& table, int n, int column, int64_t otherwise) {
  const int64_t slot = entry_of(table, n, column, otherwise);
  return slot < 0 || (table.data && slot == r.null_slot) ? kNowhere : slot;
}

// Where the state after token t goes. A buffer has no null row.
SENNIT_DEVICE int64_t step_of(const SlotRequest& r, int n, int t) {
  if (r.step_rows < 0) return slot_in(r, r.steps, n, t, n);
  const int64_t row = entry_of(r.steps, n, 0, n);
  return row < 0 ? kNowhere : row;
}

// By its own indices alone. The offsets are valid. `fault` is set if the source is kSpoilt.
SENNIT_DEVICE Passage look_up(const SlotRequest& r, int n, Fault& fault) {
  const auto offset = [&](int i) -> int {
    return r.offsets.data ? load_index(r.offsets.data, i, r.offsets.dtype) : i * r.tokens;
  };
  const Passage idle{offset(n), offset(n + 1), kNowhere, kNowhere};
  const int length = idle.end - idle.start;
  const auto spoilt = [&](int kind, int64_t value, int64_t low, int64_t high) {
    fault = {kind, n, value, low, high};
    return Passage{idle.start, idle.end, kSpoilt, kNowhere};
  };
  const int64_t count = entry_of(r.counts, n, 0, 1), checkpoint = entry_of(r.checkpoints, n, 0, 0);
  const bool counted = count >= r.least_count && count <= r.most_count;
  const int column = counted && count > 0 ? count - 1 : 0;
  const int64_t source = slot_in(r, r.sources, n, column, n);
  const int64_t last = r.stores_last ? slot_in(r, r.lasts, n, 0, source) : kNowhere;
  const bool resumed = entry_of(r.resumed, n, 0, r.resumes);
  if (length == 0 || source < 0) return idle;
  if (!counted) return spoilt(kFaultCount, count, r.least_count, r.most_count);
  if (length > r.most_tokens) return spoilt(kFaultLength, length, 0, r.most_tokens);
  if (source >= r.pool_size) return spoilt(kFaultSource, source, column, r.pool_size);
  if (last >= r.pool_size) return spoilt(kFaultLast, last, 0, r.pool_size);
  if (checkpoint > 0 && (checkpoint % kCheckpointTokens || checkpoint >= length))
    return spoilt(kFaultCheckpoint, checkpoint, 0, length);
  const int size = r.step_rows < 0 ? r.pool_size : r.step_rows;
#pragma unroll 1
  for (int t = 0; r.step_columns && t < length; ++t) {
    const int64_t step = step_of(r, n, t);
    if (step >= size) return spoilt(kFaultStep, step, t, size);
  }
  return {idle.start,
          idle.end,
          static_cast<int>(source),
          static_cast<int>(last),
          column,
          resumed,
          checkpoint > 0 ? static_cast<int>(checkpoint) : 0};
}

SENNIT_DEVICE int steps_in_pool(const SlotRequest& r, const Passage& passage) {
  return r.step_columns && r.step_rows < 0 ? passage.end - passage.start : 0;
}

SENNIT_DEVICE bool writes(const SlotRequest& r, int n, const Passage& passage, int slot) {
  bool found = passage.last == slot;
#pragma unroll 1
  for (int t = 0; t < steps_in_pool(r, passage); ++t) found |= step_of(r, n, t) == slot;
  return found;
}

// A slot that one of two sequences writes and the other uses, or kNowhere.
SENNIT_DEVICE int shared_slot(const SlotRequest& r, int n, const Passage& own, int m, const Passage& other) {
  if (writes(r, m, other, own.source)) return own.source;
#pragma unroll 1
  for (int t = -1; t < steps_in_pool(r, own); ++t) {
    const int slot = t < 0 ? own.last : step_of(r, n, t);
    if (slot >= 0 && (slot == other.source || writes(r, m, other, slot))) return slot;
  }
  return kNowhere;
}

// False if the sources are all the indices that there are, and no other row of them has a slot of this one. That is the
// usual case, and takes far fewer steps than working out every other passage.
SENNIT_DEVICE bool may_share(const SlotRequest& r, int n) {
  if (r.lasts.data || (r.steps.data && r.step_rows >= 0)) return true;
  if (!r.sources.data) return false;
  const int columns = r.sources.column_stride ? r.most_count : 1;
  bool found = false;
#pragma unroll 1
  for (int m = threadIdx.x; m < r.sequences; m += blockDim.x) {
#pragma unroll 1
    for (int theirs = 0; theirs < columns; ++theirs) {
      const int64_t slot = slot_in(r, r.sources, m, theirs, m);
#pragma unroll 1
      for (int own = 0; own < columns; ++own)
        found |= (entry_of(r.sources, n, own, n) == slot) & (slot >= 0) & (m != n);
    }
  }
  return any_in_block(found);
}

// Every thread of a block calls this with valid offsets, as the checks of faults/checks.cuh are called.
SENNIT_DEVICE Passage checked_passage(const SlotRequest& r, int n, bool reports) {
  Fault fault{-1};
  const Passage own = look_up(r, n, fault);
  if (own.source == kSpoilt && reports && threadIdx.x == 0) report(r.faults, fault);
  if (own.source < 0 || __builtin_expect(!may_share(r, n), true)) return own;
#pragma unroll 1
  for (int m = threadIdx.x; m < r.sequences; m += blockDim.x) {
    Fault theirs;
    const Passage other = look_up(r, m, theirs);
    if (m == n || other.source < 0) continue;
    const int slot = shared_slot(r, n, own, m, other);
    const int64_t row = r.step_rows < 0 ? kNowhere : step_of(r, n, 0);
    if (slot >= 0) fault = {kFaultSharedSlot, max(n, m), slot, min(n, m)};
    if (row >= 0 && row == step_of(r, m, 0)) fault = {kFaultSharedRow, max(n, m), row, min(n, m)};
  }
  if (!any_in_block(fault.kind >= 0)) return own;
  if (reports && fault.kind >= 0) report(r.faults, fault);
  return {own.start, own.end, kSpoilt, kNowhere};
}

SENNIT_DEVICE bool has_valid_offsets(const SlotRequest& r, bool reports) {
  return !r.offsets.data || check_offsets(r.faults, r.offsets, r.sequences, r.tokens, reports);
}

// The first of the packed tokens that no sequence has.
SENNIT_DEVICE int first_spare(const SlotRequest& r) {
  return r.offsets.data ? load_index(r.offsets.data, r.sequences, r.offsets.dtype) : r.tokens;
}

}  // namespace sennit::slots
