// A warpgroup's asynchronous product (sm_90a): d (64 x N) = a (64 x 16) b (16 x N) [+ d], with fp32 sums.
// b is in shared memory, named by a descriptor. a is too, or is in registers. d points to N / 2 registers.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

// Which index of an operand in shared memory is contiguous: the one summed over, or the other.
enum Major { kSumMajor = 0, kOuterMajor = 1 };

// The type of both operands.
enum Format { kBf16, kFp16 };

// Whether a left operand may stay in registers from one round of a loop to the next. ptxas has been seen to reuse such
// registers inside the loop, so this is true only for the version whose machine code was checked.
constexpr bool kOperandsMayStay = __CUDACC_VER_MAJOR__ == 13 && __CUDACC_VER_MINOR__ == 0 && __CUDACC_VER_BUILD__ == 88;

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
#define SENNIT_D32(i) SENNIT_D8(i), SENNIT_D8(i + 8), SENNIT_D8(i + 16), SENNIT_D8(i + 24)

// The accumulators of each width, as operands and by their numbers.
#define SENNIT_SUMS64 SENNIT_D32(0)
#define SENNIT_SUMS80 SENNIT_SUMS64, SENNIT_D8(32)
#define SENNIT_SUMS96 SENNIT_SUMS80, SENNIT_D8(40)
#define SENNIT_SUMS128 SENNIT_SUMS64, SENNIT_D32(32)
#define SENNIT_SUMS192 SENNIT_SUMS128, SENNIT_D32(64)
#define SENNIT_SUMS256 SENNIT_SUMS192, SENNIT_D32(96)
#define SENNIT_LIST64                                                    \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SENNIT_LIST80 SENNIT_LIST64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define SENNIT_LIST96 SENNIT_LIST80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define SENNIT_LIST128 SENNIT_LIST96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SENNIT_LIST192                                                               \
  SENNIT_LIST128                                                                     \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define SENNIT_LIST256                                                                           \
  SENNIT_LIST192                                                                                 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// The instruction's two forms. i0 and on are the numbers of the operands that follow the accumulators.
#define SENNIT_WGMMA(n, type, i0)                                                                                 \
  "{ .reg .pred add; setp.ne.u32 add, %" #i0 ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type \
  " {" SENNIT_LIST##n "}, "
#define SENNIT_WGMMA_SHARED(n, type, i0, i1, i2, i3, i4, i5, i6, i7)                                   \
  asm volatile(SENNIT_WGMMA(n, type, i0) "%" #i1 ", %" #i2 ", add, 1, %" #i3 ", %" #i4 ", %" #i5 "; }" \
               : SENNIT_SUMS##n                                                                        \
               : "r"(uint32_t(add)), "l"(a), "l"(b), "n"(Sign), "n"(int(A)), "n"(int(B)))
#define SENNIT_WGMMA_REGISTERS(n, type, i0, i1, i2, i3, i4, i5, i6, i7)                                                \
  asm volatile(SENNIT_WGMMA(n, type, i0) "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", add, 1, %" #i6 ", %" #i7 \
                                         "; }"                                                                         \
               : SENNIT_SUMS##n                                                                                        \
               : "r"(uint32_t(add)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(Sign), "n"(int(B)))
#define SENNIT_WGMMA_WIDTHS(form, type)                                             \
  static_assert(N == 64 || N == 80 || N == 96 || N == 128 || N == 192 || N == 256); \
  if constexpr (N == 64) form(64, type, 32, 33, 34, 35, 36, 37, 38, 39);            \
  if constexpr (N == 80) form(80, type, 40, 41, 42, 43, 44, 45, 46, 47);            \
  if constexpr (N == 96) form(96, type, 48, 49, 50, 51, 52, 53, 54, 55);            \
  if constexpr (N == 128) form(128, type, 64, 65, 66, 67, 68, 69, 70, 71);          \
  if constexpr (N == 192) form(192, type, 96, 97, 98, 99, 100, 101, 102, 103);      \
  if constexpr (N == 256) form(256, type, 128, 129, 130, 131, 132, 133, 134, 135)

// Sign is 1 or -1, and multiplies the product.
template <int N, Major A, Major B, int Sign = 1, Format F = kBf16>
SENNIT_DEVICE void wgmma(float* d, uint64_t a, uint64_t b, bool add) {
  if constexpr (F == kBf16) {
    SENNIT_WGMMA_WIDTHS(SENNIT_WGMMA_SHARED, "bf16");
  } else {
    SENNIT_WGMMA_WIDTHS(SENNIT_WGMMA_SHARED, "f16");
  }
}

template <int N, Major B, int Sign = 1, Format F = kBf16>
SENNIT_DEVICE void wgmma(float* d, const uint32_t (&a)[4], uint64_t b, bool add) {
  if constexpr (F == kBf16) {
    SENNIT_WGMMA_WIDTHS(SENNIT_WGMMA_REGISTERS, "bf16");
  } else {
    SENNIT_WGMMA_WIDTHS(SENNIT_WGMMA_REGISTERS, "f16");
  }
}

}  // namespace sennit
