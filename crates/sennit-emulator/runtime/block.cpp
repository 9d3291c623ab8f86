// Runs a launch, one block after another. A thread runs until it has to wait; the seed picks who runs next.
#include "block.h"

#include <stdarg.h>
#include <string.h>
#include <ucontext.h>

#include <algorithm>
#include <map>
#include <memory>
#include <numeric>
#include <random>

#include "memory.h"

__thread emulator::Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

__thread Block* block;
__thread Thread* self;
__thread uint8_t* shared_bytes;

namespace {

constexpr int kMaxThreads = 32 * kMaxWarps;

// What a host thread keeps from launch to launch. Fibers are made once, as makecontext costs system calls.
struct Host {
  Thread threads[kMaxThreads];
  std::vector<std::unique_ptr<char[]>> stacks;
  alignas(1024) uint8_t shared[kMaxSharedBytes];
  alignas(128) uint8_t params[4096];
  jmp_buf launcher;
  std::mt19937_64 random;
  int warp;
  bool lanes_descend;
  std::string report;
};
thread_local std::unique_ptr<Host> owned_host;
__thread Host* host;

std::map<std::string, Kernel>& kernels() {
  static std::map<std::string, Kernel> all;
  return all;
}

std::string format_list(const char* text, va_list arguments) {
  char buffer[1024];
  vsnprintf(buffer, sizeof buffer, text, arguments);
  return buffer;
}

[[noreturn]] void end_block(const std::string& report) {
  if (!report.empty()) host->report = format("block (%u, %u, %u)", blockIdx.x, blockIdx.y, blockIdx.z) + report;
  _longjmp(host->launcher, 1);
}

std::string deadlock_report() {
  auto state = [](int id) {
    const Thread& thread = block->threads[id];
    return thread.exited ? "exited" : "waiting " + (*thread.waits)() + format(" @%x", thread.site);
  };
  std::string report = ": deadlock";
  for (int first = 0, last = 0; first < block->thread_count; first = ++last) {
    while (last + 1 < block->thread_count && state(last + 1) == state(first)) ++last;
    report += format("\n  threads %d to %d: ", first, last) + state(first);
  }
  return report;
}

// Stays with one warp for as long as it can run, give or take, so that warps drift as far apart as barriers let them.
[[noreturn]] void run_next() {
  if (!block->warps[host->warp].runnable || host->random() % 4096 == 0) {
    int ready[kMaxWarps], count = 0;
    for (int w = 0; w < block->warp_count; ++w) {
      if (block->warps[w].runnable) ready[count++] = w;
    }
    if (count == 0) end_block(block->live_threads ? deadlock_report() : "");
    host->warp = ready[host->random() % count];
    host->lanes_descend = host->random() % 2;
  }
  const uint32_t lanes = block->warps[host->warp].runnable;
  self = &block->threads[32 * host->warp + (host->lanes_descend ? 31 - __builtin_clz(lanes) : __builtin_ctz(lanes))];
  threadIdx = self->index;
  _longjmp(self->resume, 1);
}

void suspend(const std::function<std::string()>& waits) {
  self->waits = &waits;
  block->warps[self->warp].runnable &= ~(1u << self->lane);
  if (!_setjmp(self->resume)) run_next();
}

// Never returns, so every block can start its thread again from `start`.
void fiber_main() {
  if (!_setjmp(self->start)) _longjmp(host->launcher, 1);
  block->kernel.run(host->params);
  self->site = 0;
  self->exited = true;
  block->warps[self->warp].runnable &= ~(1u << self->lane);
  --block->live_threads;
  thread_left_copies();
  thread_left_products();
  thread_left_stores();
  thread_left_barriers();
  if (block->live_threads == 0) {
    finish_mbarriers();
    finish_stores();
  }
  run_next();
}

void add_fiber() {
  const int id = host->stacks.size();
  self = &host->threads[id];
  self->id = id, self->warp = id / 32, self->lane = id % 32;
  self->stack = host->stacks.emplace_back(new char[kStackBytes]).get();
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = self->stack;
  context.uc_stack.ss_size = kStackBytes - id % 64 * 576;  // staggered, or all stacks would share a few cache sets
  makecontext(&context, fiber_main, 0);
  if (!_setjmp(host->launcher)) setcontext(&context);
}

void run_block(const Launch& launch, const Kernel& kernel, int threads) {
  Block state{launch, kernel, host->threads, threads, (threads + 31) / 32, threads, {}};
  block = &state;
  for (uint32_t id = 0; id < uint32_t(threads); ++id) {
    Thread& thread = host->threads[id];
    thread.index = {id % blockDim.x, id / blockDim.x % blockDim.y, id / blockDim.x / blockDim.y};
    thread.exited = false;
    memcpy(thread.resume, thread.start, sizeof(jmp_buf));
    state.warps[thread.warp].runnable |= 1u << thread.lane;
  }
  memset(shared_bytes, kPoison, launch.shared_bytes);
  reset_races();
  reset_copies();
  reset_barriers();
  reset_mbarriers();
  reset_stores();
  reset_products();
  host->warp = host->random() % state.warp_count;
  if (!_setjmp(host->launcher)) run_next();
  block = nullptr;
}

std::string refusal(const Launch& launch, const Kernel& kernel) {
  const Index g = launch.grid, b = launch.block;
  if (!g.x || !g.y || !g.z || g.x > 0x7fffffff || g.y > 65535 || g.z > 65535) {
    return format("a grid of (%u, %u, %u) is outside the device's limits", g.x, g.y, g.z);
  }
  const double threads = double(b.x) * b.y * b.z;
  if (threads == 0 || threads > std::min(kernel.threads, kMaxThreads) || b.z > 64) {
    return format("a block of (%u, %u, %u) is outside the kernel's limit of %d threads", b.x, b.y, b.z, kernel.threads);
  }
  if (launch.shared_bytes > kMaxSharedBytes) {
    return format("%u bytes of shared memory are over the limit of %u", launch.shared_bytes, kMaxSharedBytes);
  }
  if (launch.params_bytes != kernel.params_bytes || launch.params_bytes > sizeof host->params) {
    return format("%u bytes of parameters came, but the kernel takes %u and the limit is %zu", launch.params_bytes,
                  kernel.params_bytes, sizeof host->params);
  }
  return "";
}

void run_launch(const Launch& launch) {
  const auto found = kernels().find(launch.kernel);
  host->report = found == kernels().end() ? "no such kernel" : refusal(launch, found->second);
  if (!host->report.empty()) return;
  gridDim = launch.grid, blockDim = launch.block;
  const size_t threads = blockDim.x * blockDim.y * blockDim.z;
  while (host->stacks.size() < threads) add_fiber();
  memcpy(host->params, launch.params, launch.params_bytes);
  Launch placed = launch;
  placed.params = host->params;
  shared_bytes = host->shared;
  host->random.seed(launch.seed);
  std::vector<uint64_t> order(uint64_t(gridDim.x) * gridDim.y * gridDim.z);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), host->random);
  for (const uint64_t i : order) {
    blockIdx = {uint32_t(i % gridDim.x), uint32_t(i / gridDim.x % gridDim.y), uint32_t(i / gridDim.x / gridDim.y)};
    run_block(placed, found->second, threads);
    if (!host->report.empty()) return;
  }
}

}  // namespace

Registration::Registration(const char* name, int threads, int min_blocks, uint32_t params_bytes,
                           void (*kernel)(const void*)) {
  kernels()[name] = {threads, min_blocks, params_bytes, kernel};
}

std::string format(const char* text, ...) {
  va_list arguments;
  va_start(arguments, text);
  std::string result = format_list(text, arguments);
  va_end(arguments);
  return result;
}

void fault(const char* text, ...) {
  va_list arguments;
  va_start(arguments, text);
  const std::string what = format_list(text, arguments);
  va_end(arguments);
  end_block(format(", thread %d @%x: ", self->id, self->site) + what);
}

void sleep(Sleepers& sleepers, const std::function<std::string()>& waits) {
  sleepers.lanes[self->warp] |= 1u << self->lane;
  if (block->warps[self->warp].arrived == ~0u) {  // it sleeps for its whole warp
    for (int l = 0; l < 32; ++l) self[l - self->lane].waits = &waits;
  }
  suspend(waits);
}

void wake(Sleepers& sleepers) {
  for (int w = 0; w < block->warp_count; ++w) block->warps[w].runnable |= sleepers.lanes[w];
  sleepers = {};
}

bool gather_warp(const char* instruction, void* operands) {
  Warp& warp = block->warps[self->warp];
  if (warp.arrived && warp.instruction != instruction && strcmp(warp.instruction, instruction)) {
    fault("%s, while other lanes of the warp are at %s @%x", instruction, warp.instruction,
          self[__builtin_ctz(warp.arrived) - self->lane].site);
  }
  self->operands = operands;
  warp.instruction = instruction;
  warp.arrived |= 1u << self->lane;
  if (warp.arrived == ~0u) return true;
  suspend([instruction] { return format("for the rest of the warp at %s", instruction); });
  return false;
}

void release_warp() {
  block->warps[self->warp].arrived = 0;
  block->warps[self->warp].runnable = ~0u;
}

}  // namespace emulator

// Returns null, or a report that lives until this host thread's next launch.
extern "C" const char* sennit_emulator_launch(const emulator::Launch* launch) {
  using namespace emulator;
  if (!owned_host) owned_host.reset(host = new Host);
  run_launch(*launch);
  return host->report.empty() ? nullptr : host->report.c_str();
}
