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

// The block's dynamic shared memory, aligned to 1024 bytes.
template <class T>
SENNIT_DEVICE T& shared_memory() {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  return *reinterpret_cast<T*>(shared_bytes);
}

// A pointer into shared memory as the 32-bit address that PTX takes.
SENNIT_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

}  // namespace sennit
