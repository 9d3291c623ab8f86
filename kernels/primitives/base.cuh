// What every kernel needs: its declaration, fixed-width types, vectors and its shared memory.
// Kernels also use the built-in threadIdx, blockIdx, blockDim and gridDim.
#pragma once

#include <stdint.h>

#define SENNIT_KERNEL(threads, min_blocks) extern "C" __global__ void __launch_bounds__(threads, min_blocks)
#define SENNIT_PARAMS(Type) const __grid_constant__ Type
#define SENNIT_DEVICE __device__ __forceinline__

namespace sennit {

// N values that move as one access, aligned to their size.
template <class T, int N>
struct alignas(sizeof(T) * N) Vector {
  T at[N];
};

// The driver's description of a tensor for the copy engine. Only the host fills it in.
struct alignas(128) TensorMap {
  uint64_t opaque[16];
};

// x, but the compiler takes it for a new value. Otherwise it computes every address that depends on x before a loop,
// and then spills them.
SENNIT_DEVICE int afresh(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

// threadIdx.x, read anew for the same reason.
SENNIT_DEVICE int thread_index() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index >= 0 && index < 1024);
  return index;
}

// The block's dynamic shared memory, aligned to 1024 bytes.
template <class T>
SENNIT_DEVICE T& shared_memory() {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  return *reinterpret_cast<T*>(shared_bytes);
}

// The same for sm_90 without clusters, where it always starts after the 1 KB that the system keeps. With that known,
// addresses and wgmma's descriptors are constants, and take no registers.
template <class T>
SENNIT_DEVICE T& fixed_shared_memory() {
  constexpr uint32_t kStart = 1024;
  if (__cvta_generic_to_shared(&shared_memory<T>()) != kStart) __trap();
  return *static_cast<T*>(__cvta_shared_to_generic(kStart));
}

// A pointer into shared memory as the 32-bit address that PTX takes.
SENNIT_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

}  // namespace sennit
