// A thread's own asynchronous copies from global to shared memory (sm_80). They need no proxy fence among themselves
// and ordinary accesses. Another thread may read the data after the copier's wait and then a barrier.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

// Copies 16 aligned bytes past the L1 cache. If not `present`, it writes zeros and does not read `global`.
SENNIT_DEVICE void copy_async(uint32_t shared, const void* global, bool present = true) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.b32 absent, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent; }"
      :
      : "r"(shared), "l"(global), "r"(int{present})
      : "memory");
}

// Closes a group of this thread's copies, which may be empty.
SENNIT_DEVICE void copy_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until all but the latest `Pending` groups have landed. A thread must wait for all its copies before it ends.
template <int Pending>
SENNIT_DEVICE void copy_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace sennit
