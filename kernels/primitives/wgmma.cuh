// A warpgroup's asynchronous product (sm_90a): d (64 x N) = a (64 x 16) b (16 x N) [+ d], in bf16 with fp32 sums.
// b is in shared memory, named by a descriptor. a is too, or is in registers. d points to N / 2 registers.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

// Which index of an operand in shared memory is contiguous: the one summed over, or the other.
enum Major { kSumMajor = 0, kOuterMajor = 1 };

// Call before the first product, and after writing registers that a product will read.
SENNIT_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
SENNIT_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the latest `Pending` groups.
template <int Pending>
SENNIT_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving a use of this register across a fence or a wait.
SENNIT_DEVICE void pin_register(float& x) { asm volatile("" : "+f"(x)::"memory"); }
SENNIT_DEVICE void pin_register(uint32_t& x) { asm volatile("" : "+r"(x)::"memory"); }

// A warpgroup gives up registers, or waits to take more. All of its threads make the call.
template <int Count>
SENNIT_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
SENNIT_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

#define SENNIT_D8(i)                                                                                          \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), \
      "+f"(d[i + 7])
#define SENNIT_D32 SENNIT_D8(0), SENNIT_D8(8), SENNIT_D8(16), SENNIT_D8(24)
#define SENNIT_D64 SENNIT_D32, SENNIT_D8(32), SENNIT_D8(40), SENNIT_D8(48), SENNIT_D8(56)
#define SENNIT_R32                                                       \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SENNIT_R64                                                                   \
  SENNIT_R32                                                                         \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// One width of the instruction; i0 and on are the numbers of the operands that follow the accumulators.
#define SENNIT_WGMMA_SHARED(n, list, outputs, i0, i1, i2, i3, i4, i5)                                      \
  if constexpr (N == n)                                                                                    \
  asm volatile("{ .reg .pred add; setp.ne.u32 add, %" #i0 ", 0; wgmma.mma_async.sync.aligned.m64n" #n      \
               "k16.f32.bf16.bf16 {" list "}, %" #i1 ", %" #i2 ", add, 1, %" #i3 ", %" #i4 ", %" #i5 "; }" \
               : outputs                                                                                   \
               : "r"(uint32_t(add)), "l"(a), "l"(b), "n"(Sign), "n"(int(A)), "n"(int(B)))
#define SENNIT_WGMMA_REGISTERS(n, list, outputs, i0, i1, i2, i3, i4, i5, i6, i7)                                 \
  if constexpr (N == n)                                                                                          \
  asm volatile("{ .reg .pred add; setp.ne.u32 add, %" #i0 ", 0; wgmma.mma_async.sync.aligned.m64n" #n            \
               "k16.f32.bf16.bf16 {" list "}, {%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", add, 1, %" #i6 \
               ", %" #i7 "; }"                                                                                   \
               : outputs                                                                                         \
               : "r"(uint32_t(add)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(Sign), "n"(int(B)))

// Sign is 1 or -1, and multiplies the product.
template <int N, Major A, Major B, int Sign = 1>
SENNIT_DEVICE void wgmma(float* d, uint64_t a, uint64_t b, bool add) {
  static_assert(N == 64 || N == 128);
  SENNIT_WGMMA_SHARED(64, SENNIT_R32, SENNIT_D32, 32, 33, 34, 35, 36, 37);
  SENNIT_WGMMA_SHARED(128, SENNIT_R64, SENNIT_D64, 64, 65, 66, 67, 68, 69);
}

template <int N, Major B, int Sign = 1>
SENNIT_DEVICE void wgmma(float* d, const uint32_t (&a)[4], uint64_t b, bool add) {
  static_assert(N == 64 || N == 128);
  SENNIT_WGMMA_REGISTERS(64, SENNIT_R32, SENNIT_D32, 32, 33, 34, 35, 36, 37, 38, 39);
  SENNIT_WGMMA_REGISTERS(128, SENNIT_R64, SENNIT_D64, 64, 65, 66, 67, 68, 69, 70, 71);
}

}  // namespace sennit
