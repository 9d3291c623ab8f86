// What the Mamba-2 kernels of every route share.
#pragma once

#include "tiles/params.cuh"

namespace sennit::ssd {

// How dt + dt_bias becomes a step.
struct StepRule {
  int32_t softplus;
  float low;
  float high;
};

}  // namespace sennit::ssd
