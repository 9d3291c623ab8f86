// A thread's own asynchronous copies. The destination is poisoned at the issue, and the data lands at the wait.
#include "primitives/async_copy.cuh"

#include <string.h>

#include "memory.h"
#include "races.h"

namespace emulator {
namespace {

constexpr uint32_t kBytes = 16;

struct Piece {
  uint32_t shared, group;
  const void* global;  // null for zeros
  Site site;
};

struct Copier {
  std::vector<Piece> pieces;
  uint32_t groups;
};

// A warp's copies are one agent, whose time counts groups.
struct Copies {
  std::vector<Copier> threads;
  int agents[kMaxWarps];
};
thread_local Copies copies;

Stamp stamp_of(uint32_t group) {
  int& agent = copies.agents[self->warp];
  if (agent == 0) agent = new_agent("an asynchronous copy");
  return {agent, group + 1};
}

}  // namespace

void copy_wait(int pending) {
  ENTER();
  Copier& copier = copies.threads[self->id];
  auto piece = copier.pieces.begin();
  for (; piece != copier.pieces.end() && piece->group + pending < copier.groups; ++piece) {
    uint8_t* to = shared_bytes + piece->shared - kSharedBase;
    piece->global ? memcpy(to, piece->global, kBytes) : memset(to, 0, kBytes);
    acquire(self->warp, stamp_of(piece->group));
    record_write(piece->shared, kBytes, warp_stamp());  // from here on it is an ordinary write
  }
  copier.pieces.erase(copier.pieces.begin(), piece);
}

void reset_copies() {
  copies = {};
  copies.threads.resize(block->thread_count);
}

void thread_left_copies() {
  const Copier& copier = copies.threads[self->id];
  if (!copier.pieces.empty()) fault("it exits, but has not waited for the copy @%x", copier.pieces[0].site);
}

}  // namespace emulator

using namespace emulator;

void sennit::copy_async(uint32_t shared, const void* global, bool present) {
  ENTER();
  if (uintptr_t(global) % kBytes) fault("copy_async at %p is misaligned: it needs 16 bytes", global);
  if (present) check_global("copy_async", uintptr_t(global), kBytes);
  memset(shared_pointer("copy_async", shared, kBytes, kBytes), kPoison, kBytes);
  Copier& copier = copies.threads[self->id];
  record_write(shared, kBytes, stamp_of(copier.groups));
  copier.pieces.push_back({shared, copier.groups, present ? global : nullptr, self->site});
}

void sennit::copy_commit() { ++copies.threads[self->id].groups; }
