// What the decoder's kernels share.
//
// Those of a decode step take an Order. Before its wait() they write nothing, and read only weights.
#pragma once

#include "decoder/params.cuh"
#include "primitives/barrier.cuh"
#include "primitives/grid.cuh"
#include "tiles/activations.cuh"
#include "tiles/runs.cuh"

namespace sennit::decoder {

// A kernel starts when the one before it has ended.
struct InTurn {
  static SENNIT_DEVICE void release() {}
  static SENNIT_DEVICE void wait() {}
};

// A kernel starts as soon as there is room for it.
struct Overlapped {
  static SENNIT_DEVICE void release() { release_next_grid(); }
  static SENNIT_DEVICE void wait() { wait_for_previous_grid(); }
};

// What x would be after a store and a load. A fused kernel thus computes from the values that its buffers show.
SENNIT_DEVICE float rounded(float x, int dtype) {
  if (dtype == kBFloat16) return low_bf16(pack_bf16(x, 0.0f));
  return dtype == kFloat16 ? fp16_to_float(float_to_fp16(x)) : x;
}

SENNIT_DEVICE int element_bytes(int dtype) { return dtype == kFloat32 ? 4 : 2; }

SENNIT_DEVICE void load_run(float (&x)[kRun], const void* base, int64_t index, int dtype) {
  Run<kRun> run;
  run.fetch(base, index, dtype);
  run.unpack(x, dtype);
}

// Gives every thread the sum over the block. `shares` is in shared memory, and has a float for each warp.
template <int Threads>
SENNIT_DEVICE float sum_block(float x, float* shares) {
  x = sum_lanes<1, 32>(x);
  if (threadIdx.x % 32 == 0) shares[threadIdx.x / 32] = x;
  sync_block();
  float sum = 0.0f;
#pragma unroll
  for (int warp = 0; warp < Threads / 32; ++warp) sum += shares[warp];
  return sum;
}

SENNIT_DEVICE float inverse_rms(float squares, int count, float eps) {
  return fast_rsqrt(fmaf(squares, fast_reciprocal(static_cast<float>(count)), eps));
}

}  // namespace sennit::decoder
