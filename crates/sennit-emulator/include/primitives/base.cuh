// Host twin of kernels/primitives/base.cuh. What the twins only declare is defined in runtime/.
#pragma once

#include <stdint.h>

// build.rs replaces the marker with a declaration and a Registration.
#define SENNIT_KERNEL(threads, min_blocks) sennit_kernel_marker(threads, min_blocks)
#define SENNIT_PARAMS(Type) const Type&
#define SENNIT_DEVICE inline __attribute__((always_inline))

// What nvcc gives every kernel.
extern "C" {
int printf(const char* format, ...);
float fmaf(float, float, float) noexcept;
float fminf(float, float) noexcept;
float fmaxf(float, float) noexcept;
float fabsf(float) noexcept;
}

template <class A, class B>
SENNIT_DEVICE auto min(A a, B b) -> decltype(a | b) {
  return a < b ? a : b;
}
template <class A, class B>
SENNIT_DEVICE auto max(A a, B b) -> decltype(a | b) {
  return a > b ? a : b;
}

namespace emulator {

struct Index {
  uint32_t x, y, z;
};

// Makes a kernel known by its name when the program starts.
struct Registration {
  template <class Params>
  Registration(const char* name, int threads, int min_blocks, void (*kernel)(const Params&))
      : Registration(name, threads, min_blocks, sizeof(Params), reinterpret_cast<void (*)(const void*)>(kernel)) {}
  Registration(const char* name, int threads, int min_blocks, uint32_t params_bytes, void (*kernel)(const void*));
};

extern __thread uint8_t* shared_bytes;

}  // namespace emulator

extern __thread emulator::Index threadIdx, blockIdx, blockDim, gridDim;

namespace sennit {

template <class T, int N>
struct alignas(sizeof(T) * N) Vector {
  T at[N];
};

struct alignas(128) TensorMap {
  uint64_t opaque[16];
};

SENNIT_DEVICE int afresh(int x) { return x; }
SENNIT_DEVICE int thread_index() { return threadIdx.x; }

template <class T>
SENNIT_DEVICE T& shared_memory() {
  return *reinterpret_cast<T*>(emulator::shared_bytes);
}

template <class T>
SENNIT_DEVICE T& fixed_shared_memory() {
  return shared_memory<T>();
}

uint32_t shared_address(const void* pointer);

}  // namespace sennit
