// Finds races in shared memory with vector clocks, whichever order the warps happened to run in.
//
// An agent is a warp, or something that works behind a warp's back: a warpgroup's tensor cores, a warp's stores, the
// loads that end on one mbarrier. Each has its own time. A Clock holds how far each agent is known to have come. Two
// accesses to a byte, one of them a write, are a race unless the warp behind the second knows of the first.
#pragma once

#include "block.h"

namespace emulator {

constexpr int kMaxAgents = 192;

struct Clock {
  uint32_t of[kMaxAgents] = {};
};

struct Stamp {
  int agent;
  uint32_t time;
};

// Warp w is agent w. `name` is for reports.
int new_agent(const char* name);

// The running warp, now.
Stamp warp_stamp();

// A warp passes on all it knows, or learns what others passed on.
void release(int warp, Clock& clock);
void acquire(int warp, const Clock& clock);
void acquire(int warp, Stamp stamp);

// The running warp accesses shared memory, or has another agent do so.
void record_read(uint32_t address, uint32_t bytes, Stamp stamp);
void record_write(uint32_t address, uint32_t bytes, Stamp stamp);

}  // namespace emulator
