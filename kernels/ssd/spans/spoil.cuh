// What the results of a faulty scan become.
#pragma once

#include "faults/checks.cuh"
#include "ssd/spans/params.cuh"

namespace sennit::ssd {

// Fills a result of any float dtype with NaN. The block is one of `parts` that share the work.
SENNIT_DEVICE void spoil(void* result, int64_t halves, int part, int parts) {
#pragma unroll 1
  for (int64_t i = part * kSpanThreads + threadIdx.x; i < halves; i += parts * kSpanThreads) {
    static_cast<uint16_t*>(result)[i] = 0x7fff;
  }
}

}  // namespace sennit::ssd
