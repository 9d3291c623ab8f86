// What the decoder's kernels share.
//
// Those of a decode step take an Order. Before its wait() they touch only what no other kernel of the step writes:
// weights, the rows' indices, old keys, and states of their own. Every block waits, so that the order passes on.
#pragma once

#include "decoder/params.cuh"
#include "primitives/barrier.cuh"
#include "primitives/grid.cuh"
#include "primitives/mma.cuh"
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

// The pointer, which the compiler now computes here and not where it is used.
template <class T>
SENNIT_DEVICE T* pinned(T* pointer) {
  const uint64_t address = reinterpret_cast<uint64_t>(pointer);
  const uint64_t low = static_cast<uint32_t>(afresh(address)), high = static_cast<uint32_t>(afresh(address >> 32));
  return reinterpret_cast<T*>(high << 32 | low);
}

using Piece = Vector<uint32_t, 4>;

// Tells the compiler that a dtype is one of two.
SENNIT_DEVICE int half_dtype(int dtype) { return dtype == kBFloat16 ? kBFloat16 : kFloat16; }

// Two values in bf16 or fp16.
SENNIT_DEVICE uint32_t pack_pair(float low, float high, int dtype) {
  return dtype == kBFloat16 ? pack_bf16(low, high) : pack_fp16(low, high);
}

SENNIT_DEVICE void mma_in(int dtype, float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  dtype == kBFloat16 ? mma(d, a, b0, b1) : mma_fp16(d, a, b0, b1);
}

}  // namespace sennit::decoder
