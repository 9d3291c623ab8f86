// Adds up partial sums in a fixed order. A block takes 32 channels (x) of kTotalParts parts (y) of one plane (z).
#pragma once

#include "layer/params.cuh"
#include "primitives/barrier.cuh"
#include "tiles/elements.cuh"

namespace sennit::layer {

SENNIT_DEVICE void add_up_parts(const TotalParams& p) {
  auto& shares = shared_memory<float[kTotalLanes][32]>();
  const TotalPlane& plane = p.planes[blockIdx.z];
  const int channel = blockIdx.x * 32 + threadIdx.x, first = blockIdx.y * kTotalParts;
  const int end = channel < p.channels ? min(first + kTotalParts, p.count) : 0;
  float parts[kTotalParts / kTotalLanes], sum = 0.0f;  // All loads are in flight at once.
#pragma unroll
  for (int i = 0; i < kTotalParts / kTotalLanes; ++i) {
    const int64_t own = first + threadIdx.y + i * kTotalLanes;
    parts[i] = own < end ? plane.parts[own * p.channels + channel] : 0.0f;
  }
#pragma unroll
  for (const float part : parts) sum += part;
  shares[threadIdx.y][threadIdx.x] = sum;
  sync_block();
  if (threadIdx.y > 0 || channel >= p.channels) return;
#pragma unroll
  for (int lane = 1; lane < kTotalLanes; ++lane) sum += shares[lane][threadIdx.x];
  store_float(plane.total, (int64_t{blockIdx.y} * p.channels + channel) * plane.stride, plane.dtype, sum);
}

}  // namespace sennit::layer
