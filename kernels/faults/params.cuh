// How a kernel tells the host of a value that only the device can check.
#pragma once

#include "tiles/params.cuh"

namespace sennit {

// The kinds that faults/checks.cuh reports. A family numbers its own from kOwnFaults on.
constexpr int kFaultOffset = 0;
constexpr int kFaultSlot = 1;
constexpr int kOwnFaults = 2;

// Entry `index` of an argument holds `value`. The kind says what is wrong with that, and what the bounds mean.
struct Fault {
  int32_t kind;
  int64_t index;
  int64_t value;
  int64_t low;
  int64_t high;
};

// One for each GPU, in mapped host memory. It holds the first fault since the host took the last. Each counter has one
// side that writes it, and all three are equal while the record is free.
struct FaultRecord {
  uint32_t claimed;  // by a thread of the GPU, which then fills in the rest
  uint32_t posted;   // by that thread
  uint32_t taken;    // by the host
  uint32_t code;
  Fault fault;
};

struct FaultSite {
  FaultRecord* record;
  uint32_t code;  // by which the host knows the operation and its arguments
};

}  // namespace sennit
