#include "races.h"

#include <algorithm>

#include "memory.h"
#include "primitives/tma.cuh"

namespace emulator {
namespace {

struct Access {
  uint32_t time;
  Site site;
  uint16_t thread;
  uint8_t agent, bytes;  // a mask; 0 if there was no access
};

// Four bytes of shared memory. Forgetting an access can hide a race, but never invents one.
struct Cell {
  Access write, reads[3];
};

struct Races {
  std::vector<Cell> cells;
  std::vector<const char*> agents;
  Clock warps[kMaxWarps];
  Clock fenced;  // the ordinary writes that some fence_async_proxy() came after
};
thread_local Races races;

void join(Clock& into, const Clock& from) {
  for (size_t a = 0, n = races.agents.size(); a < n; ++a) into.of[a] = std::max(into.of[a], from.of[a]);
}

[[noreturn]] void report(const char* problem, uint32_t cell, const char* verb, const Access& now,
                         const char* earlier_verb, const Access& earlier) {
  fault("%s at shared offset %u: %s %s what %s of thread %d %s @%x", problem, 4 * cell, races.agents[now.agent], verb,
        races.agents[earlier.agent], earlier.thread, earlier_verb, earlier.site);
}

template <class Visit>
void for_cells(uint32_t address, uint32_t bytes, Stamp stamp, Visit visit) {
  Cell* cells = races.cells.data();
  for (uint32_t at = address - kSharedBase, end = at + bytes; at < end; at = (at | 3) + 1) {
    const uint8_t mask = ((1 << std::min(end - at, 4u)) - 1) << at % 4 & 15;
    visit(at / 4, cells[at / 4], Access{stamp.time, self->site, uint16_t(self->id), uint8_t(stamp.agent), mask});
  }
}

bool unordered(const Access& earlier, const Access& now, const Clock& known) {
  return earlier.bytes & now.bytes && earlier.time > known.of[earlier.agent];
}

}  // namespace

void reset_races() {
  races.cells.assign((block->launch.shared_bytes + 3) / 4, {});
  races.agents.assign(block->warp_count, "an instruction");
  races.fenced = {};
  for (int w = 0; w < block->warp_count; ++w) {
    races.warps[w] = {};
    races.warps[w].of[w] = 1;
  }
}

int new_agent(const char* name) {
  if (races.agents.size() == kMaxAgents) fault("too many mbarriers for the emulator: raise kMaxAgents");
  races.agents.push_back(name);
  return races.agents.size() - 1;
}

Stamp warp_stamp() { return {self->warp, races.warps[self->warp].of[self->warp]}; }

void release(int warp, Clock& clock) {
  join(clock, races.warps[warp]);
  ++races.warps[warp].of[warp];
}

void acquire(int warp, const Clock& clock) { join(races.warps[warp], clock); }

void acquire(int warp, Stamp stamp) {
  uint32_t& known = races.warps[warp].of[stamp.agent];
  known = std::max(known, stamp.time);
}

void record_read(uint32_t address, uint32_t bytes, Stamp stamp) {
  const Clock &known = races.warps[self->warp], &fenced = races.fenced;
  const int warps = block->warp_count;
  for_cells(address, bytes, stamp, [&](uint32_t index, Cell& cell, const Access& now) {
    if (unordered(cell.write, now, known)) report("race", index, "reads", now, "writes", cell.write);
    if (now.agent >= warps && cell.write.agent < warps && unordered(cell.write, now, fenced)) {
      report("no fence_async_proxy()", index, "reads", now, "wrote", cell.write);
    }
    // Take the place of a read that this one comes after, or else of the last.
    Access* slot = cell.reads;
    while (slot < cell.reads + 2 && slot->agent != now.agent && slot->time > known.of[slot->agent]) ++slot;
    *slot = now;
  });
}

void record_write(uint32_t address, uint32_t bytes, Stamp stamp) {
  const Clock& known = races.warps[self->warp];
  for_cells(address, bytes, stamp, [&](uint32_t index, Cell& cell, const Access& now) {
    if (unordered(cell.write, now, known)) report("race", index, "overwrites", now, "writes", cell.write);
    for (const Access& read : cell.reads) {
      if (unordered(read, now, known)) report("race", index, "overwrites", now, "reads", read);
    }
    cell.write = now;
  });
}

}  // namespace emulator

void sennit::fence_async_proxy() { emulator::release(emulator::self->warp, emulator::races.fenced); }
