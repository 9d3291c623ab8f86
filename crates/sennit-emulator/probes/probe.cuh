// What probes and planted faults share. tests/emulated/probe.rs launches them, one block at a time.
#pragma once

#include "primitives/barrier.cuh"
#include "primitives/math.cuh"
#include "primitives/mma.cuh"
#include "primitives/tma.cuh"
#include "primitives/warp.cuh"
#include "primitives/wgmma.cuh"

namespace sennit {

struct ProbeParams {
  TensorMap in_map;
  TensorMap out_map;
  const uint32_t* in;
  uint32_t* out;
  int args[8];
};

struct ProbeShared {
  uint32_t words[6144];
  Mbarrier barriers[2];
};

// Copies the first words of the input to shared memory, for every thread and for the asynchronous instructions.
SENNIT_DEVICE ProbeShared& stage(const ProbeParams& p, int words) {
  ProbeShared& s = shared_memory<ProbeShared>();
  for (int i = threadIdx.x; i < words; i += blockDim.x) s.words[i] = p.in[i];
  if (threadIdx.x == 0) {
    mbarrier_init(s.barriers[0], 1);
    mbarrier_init(s.barriers[1], 32);
  }
  fence_async_proxy();
  sync_block();
  return s;
}

// 128-byte swizzle, 1024 bytes from eight rows to the next eight, and 8192 from 64 columns to the next 64.
SENNIT_DEVICE uint64_t descriptor(uint32_t address) {
  return (address & 0x3ffff) >> 4 | uint64_t(8192 >> 4) << 16 | uint64_t(1024 >> 4) << 32 | uint64_t(1) << 62;
}

template <class T, int N>
SENNIT_DEVICE void pin(T (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin_register(registers[i]);
}

// The A registers of a warp's 16 rows at the k-th step, from a row-major matrix with `pitch` words in a row.
SENNIT_DEVICE void read_a(uint32_t (&a)[4], const uint32_t* matrix, int pitch, int k) {
  const int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
#pragma unroll
  for (int i = 0; i < 4; ++i) a[i] = matrix[(row + i % 2 * 8) * pitch + 8 * k + i / 2 * 4 + threadIdx.x % 4];
}

// Writes accumulators as a row-major matrix.
template <int Count>
SENNIT_DEVICE void write_d(uint32_t* matrix, const float (&d)[Count]) {
  const int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    matrix[(row + i / 2 % 2 * 8) * 2 * Count + i / 4 * 8 + column + i % 2] = float_bits(d[i]);
  }
}

}  // namespace sennit
