// Checks plain loads and stores. Kernels are compiled with sanitizer instrumentation, whose hooks are defined here.
#include "memory.h"

#include <algorithm>

#include "races.h"

namespace emulator {

uint8_t* shared_pointer(const char* what, uint32_t address, uint32_t bytes, uint32_t alignment) {
  const int64_t offset = int64_t(address) - kSharedBase;
  if (offset < 0 || offset + bytes > block->launch.shared_bytes) {
    fault("%s of %u bytes at offset %ld is outside the %u bytes of shared memory", what, bytes, offset,
          block->launch.shared_bytes);
  }
  if (address % alignment) fault("%s at shared offset %ld is misaligned: it needs %u bytes", what, offset, alignment);
  return shared_bytes + offset;
}

void check_global(const char* what, uintptr_t address, size_t bytes) {
  const Allocation* first = block->launch.allocations;
  const Allocation* next = std::upper_bound(first, first + block->launch.allocation_count, address,
                                            [](uintptr_t at, const Allocation& a) { return at < a.start; });
  if (next == first) fault("%s of %zu bytes at %#lx is outside any allocation", what, bytes, address);
  const uintptr_t offset = address - next[-1].start;
  if (offset > next[-1].bytes || bytes > next[-1].bytes - offset) {
    fault("%s of %zu bytes is outside any allocation: at offset %lu of one of %lu bytes", what, bytes, offset,
          next[-1].bytes);
  }
}

namespace {

bool within(uintptr_t address, const void* start, size_t bytes) { return address - uintptr_t(start) < bytes; }

// Built-in variables, the parameters, and constant tables.
bool is_constant(uintptr_t address) {
  for (const Index* index : {&threadIdx, &blockIdx, &blockDim, &gridDim}) {
    if (within(address, index, sizeof(Index))) return true;
  }
  return address == uintptr_t(&shared_bytes) || within(address, block->launch.params, block->launch.params_bytes) ||
         within(address, __executable_start, _end - __executable_start);
}

__attribute__((noinline)) void check_access(uintptr_t address, size_t bytes, bool store, const void* caller) {
  if (!store && is_constant(address)) return;
  self->site = site_of(caller);
  const char* what = store ? "a store" : "a load";
  if (!within(address, shared_bytes, kMaxSharedBytes)) return check_global(what, address, bytes);
  const uint32_t shared = address - uintptr_t(shared_bytes) + kSharedBase;
  shared_pointer(what, shared, bytes, 1);
  store ? record_write(shared, bytes, warp_stamp()) : record_read(shared, bytes, warp_stamp());
}

inline void access(uintptr_t address, size_t bytes, bool store, const void* caller) {
  if (!within(address, self->stack, kStackBytes)) check_access(address, bytes, store, caller);
}

}  // namespace
}  // namespace emulator

uint32_t sennit::shared_address(const void* pointer) {
  using namespace emulator;
  ENTER();
  if (!within(uintptr_t(pointer), shared_bytes, kMaxSharedBytes + 1)) fault("%p is not in shared memory", pointer);
  return static_cast<const uint8_t*>(pointer) - shared_bytes + kSharedBase;
}

#define HOOKS(suffix, bytes, ...)                                         \
  void __tsan_read##suffix(uintptr_t address, ##__VA_ARGS__) {            \
    emulator::access(address, bytes, false, __builtin_return_address(0)); \
  }                                                                       \
  void __tsan_write##suffix(uintptr_t address, ##__VA_ARGS__) {           \
    emulator::access(address, bytes, true, __builtin_return_address(0));  \
  }

extern "C" {
HOOKS(1, 1)
HOOKS(2, 2)
HOOKS(4, 4)
HOOKS(8, 8)
HOOKS(16, 16)
HOOKS(_range, bytes, size_t bytes)
void __tsan_init() {}

struct TypeMismatch {
  const char* file;
  uint32_t line, column;
  const void* type;
  uint8_t log_alignment;
};

void __ubsan_handle_type_mismatch_v1(const TypeMismatch* data, uintptr_t address) {
  ENTER();
  emulator::fault("an access at %#lx is misaligned: its type needs %d bytes", address, 1 << data->log_alignment);
}
}
