// Host twin of kernels/primitives/wgmma.cuh.
#pragma once

#include "primitives/base.cuh"

namespace emulator {

// What all threads of a warpgroup must agree on. `a` is 0 if A is in registers.
struct Product {
  int n, sign;
  bool a_outer_major, b_outer_major, fp16, add;
  uint64_t a, b;
};

void wgmma(Product product, float* d, const uint32_t* a);
void wgmma_wait(int pending);
void set_registers(int count, bool grow);

}  // namespace emulator

namespace sennit {

enum Major { kSumMajor = 0, kOuterMajor = 1 };
enum Format { kBf16, kFp16 };

constexpr bool kOperandsMayStay = true;

void wgmma_fence();
void wgmma_commit();

template <int Pending>
SENNIT_DEVICE void wgmma_wait() {
  emulator::wgmma_wait(Pending);
}

SENNIT_DEVICE void pin_register(float&) {}
SENNIT_DEVICE void pin_register(uint32_t&) {}

template <int Count>
SENNIT_DEVICE void shrink_registers() {
  emulator::set_registers(Count, false);
}
template <int Count>
SENNIT_DEVICE void grow_registers() {
  emulator::set_registers(Count, true);
}

template <int N, Major A, Major B, int Sign = 1, Format F = kBf16>
SENNIT_DEVICE void wgmma(float* d, uint64_t a, uint64_t b, bool add) {
  static_assert(N % 8 == 0 && N <= 256);
  emulator::wgmma({N, Sign, A == kOuterMajor, B == kOuterMajor, F == kFp16, add, a, b}, d, nullptr);
}

template <int N, Major B, int Sign = 1, Format F = kBf16>
SENNIT_DEVICE void wgmma(float* d, const uint32_t (&a)[4], uint64_t b, bool add) {
  static_assert(N % 8 == 0 && N <= 256);
  emulator::wgmma({N, Sign, false, B == kOuterMajor, F == kFp16, add, 0, b}, d, a);
}

}  // namespace sennit
