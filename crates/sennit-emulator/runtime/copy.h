// What the copy engine shares with mbarriers.
#pragma once

#include "primitives/mbarrier.cuh"
#include "races.h"

namespace emulator {

// Part of a copy. `global` is null where a box lies outside its tensor.
struct Run {
  uint32_t shared, bytes;
  uint8_t* global;
};
using Copy = std::vector<Run>;

// Poisons the destination. The data lands when a thread waits for the phase that counts it.
void issue_load(const Copy& copy, sennit::Mbarrier& barrier);

}  // namespace emulator
