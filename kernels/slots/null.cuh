// The check of a slot, where one slot of the pool stands for padding.
#pragma once

#include "faults/checks.cuh"

namespace sennit {

// As checked_slot. `null_slot` is -1 if there is none, and always without `slots`.
SENNIT_DEVICE int64_t checked_slot_or_null(const FaultSite& site, const DenseArray& slots, int sequences, int sequence,
                                           int64_t pool_size, int null_slot, bool reports) {
  if (null_slot >= 0 && load_index(slots.data, sequence, slots.dtype) == null_slot) return kPaddingSlot;
  return checked_slot(site, slots, sequences, sequence, pool_size, reports);
}

}  // namespace sennit
