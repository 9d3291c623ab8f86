// mbarriers, and the loads that end on them.
#include <string.h>

#include <deque>

#include "copy.h"
#include "memory.h"

namespace emulator {
namespace {

// An Mbarrier's word holds this plus its index in `states`.
constexpr uint64_t kTag = 0x7ff8ba55'7ff80000;

struct State {
  uint32_t offset;
  int agent, arrivals, missing;
  int64_t expected_bytes, issued_bytes;
  uint32_t phase;
  Site last_load;
  Copy loads;
  Clock arriving, ended;
  Sleepers sleepers;
};
thread_local std::deque<State> states;

uint32_t address_of(const sennit::Mbarrier& barrier) {
  const uintptr_t offset = reinterpret_cast<const uint8_t*>(&barrier) - shared_bytes;
  if (offset >= kMaxSharedBytes) fault("the mbarrier is not in shared memory");
  shared_pointer("an mbarrier", offset + kSharedBase, 8, 8);
  return offset + kSharedBase;
}

State& state_of(const sennit::Mbarrier& barrier) {
  const uint32_t address = address_of(barrier);
  if (barrier.state - kTag >= states.size()) {
    fault("the mbarrier at shared offset %u is not initialised, or was overwritten", address - kSharedBase);
  }
  record_read(address, 8, warp_stamp());
  return states[barrier.state - kTag];
}

bool can_end(const State& state) { return state.missing == 0 && state.issued_bytes == state.expected_bytes; }

void end_phase(State& state) {
  for (const Run& run : state.loads) {
    uint8_t* to = shared_bytes + run.shared - kSharedBase;
    run.global ? memcpy(to, run.global, run.bytes) : memset(to, 0, run.bytes);
  }
  state.loads.clear();
  state.missing = state.arrivals;
  state.expected_bytes = state.issued_bytes = 0;
  state.arriving.of[state.agent] = ++state.phase;
  state.ended = state.arriving;
}

// A phase with loads is ended by the first thread that needs it to be.
void settle(State& state) {
  if (state.missing == 0 && state.issued_bytes > state.expected_bytes) {
    fault("the mbarrier at shared offset %u expects %ld bytes, but loads bring %ld", state.offset, state.expected_bytes,
          state.issued_bytes);
  }
  if (!can_end(state)) return;
  if (state.loads.empty()) end_phase(state);
  wake(state.sleepers);
}

void arrive(sennit::Mbarrier& barrier, int bytes) {
  State& state = state_of(barrier);
  if (state.missing == 0) {
    fault("an arrival too many at the mbarrier at shared offset %u: its phase still waits for loads", state.offset);
  }
  state.expected_bytes += bytes;
  if (bytes < 0 || state.expected_bytes >= 1 << 20) fault("an mbarrier cannot expect %ld bytes", state.expected_bytes);
  --state.missing;
  release(self->warp, state.arriving);
  settle(state);
}

}  // namespace

void issue_load(const Copy& copy, sennit::Mbarrier& barrier) {
  State& state = state_of(barrier);
  for (const Run& run : copy) {
    record_write(run.shared, run.bytes, {state.agent, state.phase + 1});
    memset(shared_bytes + run.shared - kSharedBase, kPoison, run.bytes);
    state.loads.push_back(run);
    state.issued_bytes += run.bytes;
  }
  state.last_load = self->site;
  settle(state);
}

void reset_mbarriers() { states.clear(); }

void finish_mbarriers() {
  for (const State& state : states) {
    if (!state.loads.empty()) fault("the block ends, but nobody waited for the load @%x", state.last_load);
  }
}

}  // namespace emulator

using namespace emulator;

void sennit::mbarrier_init(Mbarrier& barrier, int arrivals) {
  ENTER();
  if (arrivals < 1 || arrivals >= 1 << 20) fault("an mbarrier cannot count %d arrivals", arrivals);
  const uint32_t address = address_of(barrier);
  record_write(address, 8, warp_stamp());
  barrier.state = kTag + states.size();
  states.push_back({address - kSharedBase, new_agent("an asynchronous load"), arrivals, arrivals});
}

void sennit::mbarrier_arrive(Mbarrier& barrier) {
  ENTER();
  arrive(barrier, 0);
}

void sennit::mbarrier_arrive_expecting(Mbarrier& barrier, int bytes) {
  ENTER();
  arrive(barrier, bytes);
}

void sennit::mbarrier_wait(Mbarrier& barrier, int parity) {
  ENTER();
  if (parity != 0 && parity != 1) fault("a parity is 0 or 1, not %d", parity);
  State& state = state_of(barrier);
  while (int(state.phase % 2) == parity) {
    if (can_end(state)) {
      end_phase(state);
      break;
    }
    sleep(state.sleepers, [&state] {
      return format(
          "for phase %u of the mbarrier at shared offset %u, which has %d of %d arrivals and %ld of %ld bytes",
          state.phase, state.offset, state.arrivals - state.missing, state.arrivals, state.issued_bytes,
          state.expected_bytes);
    });
  }
  acquire(self->warp, state.ended);
}
