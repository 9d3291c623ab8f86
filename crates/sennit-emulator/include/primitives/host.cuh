// Host twin of kernels/primitives/host.cuh. The host does not run while a kernel does.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

SENNIT_DEVICE uint32_t read_from_host(const uint32_t* word) { return *word; }
SENNIT_DEVICE void post_to_host(uint32_t* word, uint32_t value) { *word = value; }

SENNIT_DEVICE bool claim(uint32_t* word, uint32_t from, uint32_t to) {
  if (*word != from) return false;
  *word = to;
  return true;
}

}  // namespace sennit
