// The block's barrier and the named ones.
#include "primitives/barrier.cuh"

#include "primitives/vote.cuh"
#include "races.h"

namespace emulator {
namespace {

struct Barrier {
  int arrived, threads;
  uint32_t warps, waiting_warps;
  Clock clock;
  Sleepers sleepers;
};

thread_local Barrier barriers[16];
// Of the threads that have arrived at the block's barrier, and of those for which it opened last.
thread_local bool votes, outcome;

void open(Barrier& barrier) {
  for (int w = 0; w < block->warp_count; ++w) {
    if (barrier.waiting_warps >> w & 1) acquire(w, barrier.clock);
  }
  wake(barrier.sleepers);
  barrier = {};
}

// Threads that have exited count as arrived.
bool open_block_barrier() {
  Barrier& barrier = barriers[0];
  if (barrier.arrived == 0 || barrier.arrived < block->live_threads) return false;
  for (int w = 0; w < block->warp_count; ++w) release(w, barrier.clock);
  barrier.waiting_warps = ~0u;
  outcome = votes;
  votes = false;
  open(barrier);
  return true;
}

bool meet_block(const char* where, bool vote) {
  votes |= vote;
  ++barriers[0].arrived;
  if (!open_block_barrier()) sleep(barriers[0].sleepers, [&] { return where; });
  return outcome;
}

struct Arrival {
  int id, threads;
};

void arrive(const char* instruction, Arrival mine, bool wait) {
  const auto [id, threads] = mine;
  if (id < 1 || id > 15) fault("named barriers are 1 to 15, not %d", id);
  if (threads <= 0 || threads % 32 || threads > block->thread_count) fault("a barrier of %d threads", threads);
  warp_instruction(instruction, mine, [&](Arrival** lanes) {
    Barrier& barrier = barriers[mine.id];
    const uint32_t warp = 1u << self->warp;
    for (int l = 0; l < 32; ++l) {
      if (lanes[l]->id != mine.id || lanes[l]->threads != mine.threads) fault("lanes name different barriers");
    }
    if (barrier.arrived && barrier.threads != mine.threads) {
      fault("barrier %d is for %d threads here, but for %d in other warps", mine.id, mine.threads, barrier.threads);
    }
    if (barrier.warps & warp) fault("the warp arrives twice at barrier %d before it has opened", mine.id);
    barrier.threads = mine.threads;
    barrier.arrived += 32;
    barrier.warps |= warp;
    if (wait) barrier.waiting_warps |= warp;
    release(self->warp, barrier.clock);
    if (barrier.arrived == barrier.threads) return open(barrier);
    if (!wait) return;
    sleep(barrier.sleepers, [&] {
      return format("at barrier %d, which has %d of %d threads", mine.id, barrier.arrived, barrier.threads);
    });
  });
}

}  // namespace

void reset_barriers() {
  for (Barrier& barrier : barriers) barrier = {};
  votes = false;
}

void thread_left_barriers() { open_block_barrier(); }

}  // namespace emulator

using namespace emulator;

void sennit::sync_block() {
  ENTER();
  meet_block("at sync_block", false);
}

bool sennit::any_in_block(bool vote) {
  ENTER();
  return meet_block("at any_in_block", vote);
}

void sennit::sync_named(int barrier, int threads) {
  ENTER();
  arrive("sync_named", {barrier, threads}, true);
}

void sennit::arrive_named(int barrier, int threads) {
  ENTER();
  arrive("arrive_named", {barrier, threads}, false);
}

bool sennit::elect_lane() {
  ENTER();
  if (gather_warp("elect_lane", nullptr)) release_warp();
  return self->lane == 0;
}
