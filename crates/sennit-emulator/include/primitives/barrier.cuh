// Host twin of kernels/primitives/barrier.cuh.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

void sync_block();
void sync_named(int barrier, int threads);
void arrive_named(int barrier, int threads);
bool elect_lane();

}  // namespace sennit
