// Words of mapped host memory, which the host reads and writes while kernels run.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

// Sees what the host wrote last, and comes after all that the host did before that.
SENNIT_DEVICE uint32_t read_from_host(const uint32_t* word) {
  uint32_t value;
  asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

// A host that sees the value also sees what this thread wrote before.
SENNIT_DEVICE void post_to_host(uint32_t* word, uint32_t value) {
  asm volatile("st.release.sys.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

// Turns `from` into `to`, and says whether this thread did. It is atomic only within the GPU, so the host must not
// write the word.
SENNIT_DEVICE bool claim(uint32_t* word, uint32_t from, uint32_t to) { return atomicCAS(word, from, to) == from; }

}  // namespace sennit
