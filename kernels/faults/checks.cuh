// Checks of offsets and slots, and the report of a fault. A kernel that finds one stores nothing for that sequence and
// writes kNaN to its results. The host raises the error at its next call.
//
// Every thread of a one-dimensional block calls a check with the same arguments, and gets the same answer. Many blocks
// may check the same thing: `reports` is true in one of them, as a report crosses the bus several times.
#pragma once

#include "faults/params.cuh"
#include "primitives/host.cuh"
#include "primitives/vote.cuh"
#include "tiles/runs.cuh"

namespace sennit {

constexpr float kNaN = __builtin_nanf("");

// Any thread may call this. It does nothing while an earlier fault waits for the host.
SENNIT_DEVICE void report(const FaultSite& site, const Fault& fault) {
  FaultRecord& record = *site.record;
  const uint32_t taken = read_from_host(&record.taken);
  if (!claim(&record.claimed, taken, taken + 1)) return;
  record.code = site.code;
  record.fault = fault;
  post_to_host(&record.posted, taken + 1);
}

// Whether the `sequences + 1` offsets never decrease and stay within `tokens`, and the first is at most `latest_start`.
// One bad offset spoils the whole call, since the sequences around it may overlap.
SENNIT_DEVICE bool check_offsets(const FaultSite& site, const DenseArray& offsets, int sequences, int tokens,
                                 bool reports, int latest_start = 0) {
  const auto judge = [&](int i) {
    Integer own, previous;
    own.fetch(offsets, i);
    previous.fetch(offsets, max(i - 1, 0));
    return Fault{kFaultOffset, i, own.value(offsets), i ? previous.value(offsets) : 0, i ? tokens : latest_start};
  };
  const auto is_bad = [](const Fault& offset) { return (offset.value < offset.low) | (offset.value > offset.high); };
  const auto any_is_bad = [&](const auto* values) {
    bool found = (values[0] < 0) | (values[0] > latest_start) | (values[sequences] > tokens);
    const auto falls = [&](int i) { return values[min(i, sequences)] > values[min(i + 1, sequences)]; };
#pragma unroll 1
    for (int i = threadIdx.x; i < sequences; i += 2 * blockDim.x) found |= falls(i) | falls(i + blockDim.x);
    return found;
  };
  const bool bad = offsets.dtype == kInt32 ? any_is_bad(static_cast<const int32_t*>(offsets.data))
                                           : any_is_bad(static_cast<const int64_t*>(offsets.data));
  if (__builtin_expect(!any_in_block(bad), true)) return true;
  if (reports && threadIdx.x == 0) {
    int first = 0;
#pragma unroll 1
    while (first < sequences && !is_bad(judge(first))) ++first;
    report(site, judge(first));
  }
  return false;
}

// So many slots a warp can judge by itself, one in each lane.
constexpr int kWarpSlots = 32;

// Whether an entry of `indices` other than `own` holds `value`. A thread's first read does not wait for `value`,
// which is entry `own`.
SENNIT_DEVICE bool is_repeated(const DenseArray& indices, int count, int own, int64_t value) {
  if (count == 1) return false;
  const uint32_t wide = indices.dtype == kInt64;
  const auto matches = [&](uint32_t i) {
    return (static_cast<const int32_t*>(indices.data)[i << wide] == static_cast<int32_t>(value)) & (i != own);
  };
  const int thread = threadIdx.x, threads = blockDim.x;
  bool found = matches(min(count <= kWarpSlots ? thread % 32 : thread, count - 1));
  if (__builtin_expect(count > threads, false)) {
    using Words = Vector<int32_t, 4>;
    const int whole = reinterpret_cast<uintptr_t>(indices.data) % sizeof(Words) ? 0 : (count << wide) / 4;
    // Any word that agrees is a suspect, but for the entry's own.
    const auto suspects = [&](int i) {
      const Words words = static_cast<const Words*>(indices.data)[i];
      int equal = -(i == (own << wide) / 4);
#pragma unroll
      for (int k = 0; k < 4; ++k) equal += words.at[k] == static_cast<int32_t>(value);
      return equal > 0;
    };
#pragma unroll 1
    for (int i = thread; i < whole; i += 2 * threads) found |= suspects(i) | suspects(min(i + threads, whole - 1));
#pragma unroll 1
    for (int i = (4 * whole >> wide) + thread; i < count; i += threads) found |= matches(i);
  }
  // In a small batch each warp has seen every entry.
  if (__builtin_expect(count <= kWarpSlots ? !ballot(found) : !any_in_block(found), true)) return false;
  // So far only the low words agree.
  found = false;
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += blockDim.x)
    found |= i != own && load_index(indices.data, i, indices.dtype) == value;
  return any_in_block(found);
}

constexpr int64_t kPaddingSlot = -1;
constexpr int64_t kFaultySlot = -2;

// The slot of one of `sequences`, in a pool of `pool_size`: its own number without `slots`. It is kPaddingSlot if it is
// negative, and kFaultySlot if it lies past the pool or another sequence has it too.
SENNIT_DEVICE int64_t checked_slot(const FaultSite& site, const DenseArray& slots, int sequences, int sequence,
                                   int64_t pool_size, bool reports) {
  if (!slots.data) return sequence;
  Integer raw;
  raw.fetch(slots, sequence);
  const int64_t slot = raw.value(slots);
  const bool repeated = is_repeated(slots, sequences, sequence, slot);
  if (__builtin_expect(slot >= 0 && slot < pool_size && !repeated, true)) return slot;
  if (slot < 0) return kPaddingSlot;
  if (reports && threadIdx.x == 0) {
    // Of the sequences on one slot, all but the first have it again.
    bool is_named = slot >= pool_size;
#pragma unroll 1
    for (int i = 0; i < sequence && !is_named; ++i) is_named = load_index(slots.data, i, slots.dtype) == slot;
    if (is_named) report(site, {kFaultSlot, sequence, slot, 0, pool_size});
  }
  return kFaultySlot;
}

// What checked_slot gives for a sound slot among at most kWarpSlots, with no barrier. A negative answer settles
// nothing.
SENNIT_DEVICE int slot_at_a_glance(const DenseArray& slots, int sequences, int sequence, int pool_size) {
  const int other = min(static_cast<int>(threadIdx.x % 32), sequences - 1);
  Integer own, seen;
  own.fetch(slots, sequence);
  seen.fetch(slots, other);
  const bool outside = static_cast<uint64_t>(own.value(slots)) >= static_cast<uint32_t>(pool_size);
  return ballot((sequences > kWarpSlots) | outside | ((seen.low == own.low) & (other != sequence))) ? -1 : own.low;
}

// What a sequence without a slot gets for its results.
SENNIT_DEVICE float result_without(int64_t slot) { return slot == kFaultySlot ? kNaN : 0.0f; }

}  // namespace sennit
