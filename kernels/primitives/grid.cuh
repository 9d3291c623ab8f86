// Overlap of a kernel with the one before it in its stream (sm_90), for launches that allow it.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

// The next kernel may start once every block of this one has called this or ended.
SENNIT_DEVICE void release_next_grid() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// Waits until the kernel before this one has ended, and its writes can be seen.
SENNIT_DEVICE void wait_for_previous_grid() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Brings a line into L2. It reads no value, so it may come before the wait.
SENNIT_DEVICE void prefetch_line(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

}  // namespace sennit
