// Parameters of the kernel that turns a layer's offsets into ids.
#pragma once

#include "faults/params.cuh"

namespace sennit::packing {

constexpr int kPackingThreads = 256;

// The last offset is `value`, in a batch of `low` rows and `high` tokens in all.
constexpr int kFaultShort = kOwnFaults;

struct PackingParams {
  DenseArray given;
  int32_t* offsets;
  int32_t* ids;
  float* verdict;
  FaultSite faults;
  int32_t sequences;
  int32_t rows;
  int32_t tokens;  // of all rows
};

}  // namespace sennit::packing
