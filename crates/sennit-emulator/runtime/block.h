// One block in flight: its threads as fibers, how they wait for each other, and how a fault ends the launch.
#pragma once

#include <setjmp.h>

#include <functional>
#include <string>
#include <vector>

#include "primitives/base.cuh"

// Starts every function that kernels call, so that a report can name the kernel's line.
#define ENTER() (emulator::self->site = emulator::site_of(__builtin_return_address(0)))

extern "C" const char __executable_start[], _end[];

namespace emulator {

constexpr int kMaxWarps = 32;
constexpr size_t kStackBytes = 256 << 10;

// A call in a kernel, as an offset into this program. Reports print it as "@hex", which src/report.rs makes a line.
using Site = uint32_t;
inline Site site_of(const void* return_address) {
  return static_cast<const char*>(return_address) - 1 - __executable_start;
}

struct Allocation {
  uintptr_t start, bytes;
};

// Mirrors `Launch` in src/runtime.rs.
struct Launch {
  const char* kernel;
  Index grid, block;
  uint32_t shared_bytes, params_bytes;
  const void* params;
  const Allocation* allocations;  // sorted
  size_t allocation_count;
  uint64_t seed;
};

struct Kernel {
  int threads, min_blocks;
  uint32_t params_bytes;
  void (*run)(const void*);
};

struct Thread {
  int id, warp, lane;
  Index index;
  Site site;
  bool exited;
  void* operands;                             // of the warp instruction that it is in
  const std::function<std::string()>* waits;  // says for what, while it sleeps
  char* stack;
  jmp_buf start, resume;
};

// Sleeping threads, as a mask of lanes for each warp.
struct Sleepers {
  uint32_t lanes[kMaxWarps] = {};
};

struct Warp {
  uint32_t runnable, arrived;
  const char* instruction;  // at which the `arrived` lanes stand
};

struct Block {
  const Launch& launch;
  const Kernel& kernel;
  Thread* threads;
  int thread_count, warp_count, live_threads;
  Warp warps[kMaxWarps];
};

extern __thread Block* block;
extern __thread Thread* self;

__attribute__((format(printf, 1, 2))) std::string format(const char* text, ...);

// Ends the launch with a report that names the running thread.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fault(const char* text, ...);

// Lets others run until wake(sleepers). `waits` describes the wait if it turns out to be a deadlock.
void sleep(Sleepers& sleepers, const std::function<std::string()>& waits);
void wake(Sleepers& sleepers);

// Returns true at once in the last lane of a warp to arrive, and false in the others after it has called
// release_warp().
bool gather_warp(const char* instruction, void* operands);
void release_warp();

// An instruction that a whole warp executes together: `run` is called once, with every lane's operands.
template <class Operands, class Run>
void warp_instruction(const char* instruction, Operands& operands, Run run) {
  if (!gather_warp(instruction, &operands)) return;
  Operands* lanes[32];
  for (int l = 0; l < 32; ++l) lanes[l] = static_cast<Operands*>(self[l - self->lane].operands);
  run(lanes);
  release_warp();
}

// Each unit keeps its own state for the running block.
void reset_races();
void reset_copies();
void reset_barriers();
void reset_mbarriers();
void reset_stores();
void reset_products();
void thread_left_barriers();
void thread_left_copies();
void thread_left_products();
void thread_left_stores();
void finish_mbarriers();
void finish_stores();

}  // namespace emulator
