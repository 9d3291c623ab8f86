// A warpgroup's products over whole tiles. Warp w of the group owns rows 16 w to 16 w + 15 of the result.
// A batch reads: begin_products(registers...), product(...) one or more times, wgmma_commit(), end_products(sums...).
#pragma once

#include "primitives/wgmma.cuh"
#include "tiles/tile.cuh"

namespace sennit {

// A matrix in shared memory as an operand, in panels of `Rows` rows. A step covers 16 values of the summed index.
template <Major Order, int Rows = 64, Format F = kBf16>
struct Operand {
  uint32_t address;

  SENNIT_DEVICE uint64_t descriptor(int step) const {
    constexpr uint32_t kSwizzle128 = 1u << 30, kEightRows = 1024 / 16, kPanel = Rows * 128, kNextPanel = kPanel / 16;
    constexpr int kSteps = Rows / 16;
    const uint32_t offset =
        Order == kSumMajor ? step / 4 * kPanel + step % 4 * 32 : step / kSteps * sizeof(Tile) + step % kSteps * 2048;
    const uint32_t low = (address & 0x3ffff) / 16 + (kNextPanel << 16) + offset / 16;
    return uint64_t(kSwizzle128 | kEightRows) << 32 | low;
  }
};

// The product sums over the matrix's columns.
template <class Matrix>
SENNIT_DEVICE Operand<kSumMajor> over_columns(const Matrix& matrix) {
  return {shared_address(&matrix)};
}

// The product sums over the matrix's rows. Rows from 64 on lie one tile further.
template <class Matrix>
SENNIT_DEVICE Operand<kOuterMajor> over_rows(const Matrix& matrix) {
  return {shared_address(&matrix)};
}

template <class T, int Count, int Size>
SENNIT_DEVICE void pin(T (&x)[Count][Size]) {
#pragma unroll
  for (int i = 0; i < Count * Size; ++i) pin_register(x[i / Size][i % Size]);
}

// Takes the sums and operands that ordinary instructions have written.
template <class... Registers>
SENNIT_DEVICE void begin_products(Registers&... registers) {
  (pin(registers), ...);
  wgmma_fence();
}

// Waits for all but the latest `Pending` commits, and takes the sums that they finished.
template <int Pending = 0, class... Sums>
SENNIT_DEVICE void end_products(Sums&... sums) {
  wgmma_wait<Pending>();
  (pin(sums), ...);
}

enum Update { kAssign, kAdd, kSubtract };

template <Update How, int Blocks, int Steps, Major B, int Rows, Format F>
SENNIT_DEVICE void product(Block (&sum)[Blocks], const Fragment (&a)[Steps], Operand<B, Rows, F> b) {
#pragma unroll
  for (int step = 0; step < Steps; ++step) {
    wgmma<16 * Blocks, B, How == kSubtract ? -1 : 1, F>(&sum[0][0], a[step], b.descriptor(step),
                                                        How != kAssign || step);
  }
}

template <Update How, int Steps, int Blocks, Major A, Major B, int RowsA, int RowsB, Format F>
SENNIT_DEVICE void product(Block (&sum)[Blocks], Operand<A, RowsA, F> a, Operand<B, RowsB, F> b) {
#pragma unroll
  for (int step = 0; step < Steps; ++step) {
    wgmma<16 * Blocks, A, B, How == kSubtract ? -1 : 1, F>(&sum[0][0], a.descriptor(step), b.descriptor(step),
                                                           How != kAssign || step);
  }
}

}  // namespace sennit
