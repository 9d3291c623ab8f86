// Matrices of any height in shared memory, in bf16 or fp16, and the registers that meet them.
#pragma once

#include "attention/hopper/params.cuh"
#include "tiles/product.cuh"

namespace sennit::attention::hopper {

// Panels of 64 columns, each swizzled as a Panel is. Columns past a head's size hold zeros.
template <Format F, int Rows, int Columns>
struct alignas(1024) Strip {
  static constexpr int kPanels = (Columns + kPanelColumns - 1) / kPanelColumns;
  uint16_t panels[kPanels][Rows][kPanelColumns];

  SENNIT_DEVICE uint32_t address(int panel, int row) const { return shared_address(this) + (panel * Rows + row) * 128; }

  SENNIT_DEVICE Operand<kSumMajor, Rows, F> over_columns(int first_row = 0) const { return {address(0, first_row)}; }
  SENNIT_DEVICE Operand<kOuterMajor, Rows, F> over_rows(int first_panel = 0) const { return {address(first_panel, 0)}; }

  // What a lane names to move a 16 x 16 block.
  SENNIT_DEVICE uint32_t block(int lane, int row_block, int column_block) const {
    const int piece = (2 * column_block + lane / 16) % 8;
    return address(column_block / 4, 16 * row_block + lane % 16) + (piece ^ lane % 8) * 16;
  }
};

template <Format F>
SENNIT_DEVICE uint32_t pack_pair(float low, float high) {
  return F == kBf16 ? pack_bf16(low, high) : pack_fp16(low, high);
}

template <Format F>
SENNIT_DEVICE float unpack_half(uint32_t pair, int half) {
  if (F == kBf16) return half ? high_bf16(pair) : low_bf16(pair);
  return half ? high_fp16(pair) : low_fp16(pair);
}

// Calls visit(block, element) for each of a lane's values, from block `First` to before `End`.
template <int End, int First = 0, class Visit>
SENNIT_DEVICE void for_elements(Visit visit) {
#pragma unroll
  for (int i = 8 * First; i < 8 * End; ++i) visit(i / 8, i % 8);
}

template <int Blocks>
SENNIT_DEVICE void clear(Block (&x)[Blocks]) {
  for_elements<Blocks>([&](int b, int e) { x[b][e] = 0.0f; });
}

template <Format F, int Blocks>
SENNIT_DEVICE void round_to(Fragment (&packed)[Blocks], const Block (&x)[Blocks]) {
#pragma unroll
  for (int i = 0; i < 4 * Blocks; ++i)
    packed[i / 4][i % 4] = pack_pair<F>(x[i / 4][i % 4 * 2], x[i / 4][i % 4 * 2 + 1]);
}

// A warpgroup's 64 rows of a strip as the left operand of many products. Its first `Wanted` blocks of columns stay in
// registers, which spares shared memory's bandwidth.
template <int Wanted>
struct KeptRows {
  static constexpr int kHeld = kOperandsMayStay ? Wanted : 0;
  Fragment held[kHeld ? kHeld : 1];

  template <class Left>
  SENNIT_DEVICE void load(const Left& left, int row_block) {
    const int lane = lane_index();
#pragma unroll
    for (int step = 0; step < kHeld; ++step) load_matrices(held[step], left.block(lane, row_block, step));
    if constexpr (kHeld > 0) pin(held);
  }

  // sum = left right^T
  template <int Blocks, Format F, int Rows, int Columns>
  SENNIT_DEVICE void multiply(Block (&sum)[Blocks], const Strip<F, Rows, Columns>& left, int part,
                              const Strip<F, 16 * Blocks, Columns>& right) const {
    const auto a = left.over_columns(kPartRows * afresh(part));
    const auto b = right.over_columns();
#pragma unroll
    for (int step = 0; step < Columns / 16; ++step) {
      if (step < kHeld) {
        wgmma<16 * Blocks, kSumMajor, 1, F>(&sum[0][0], held[step], b.descriptor(step), step);
      } else {
        wgmma<16 * Blocks, kSumMajor, kSumMajor, 1, F>(&sum[0][0], a.descriptor(step), b.descriptor(step), step);
      }
    }
    wgmma_commit();
  }
};

// The same with nothing in registers.
template <int Blocks, class Left, class Right>
SENNIT_DEVICE void multiply_rows(Block (&sum)[Blocks], const Left& left, int part, const Right& right) {
  KeptRows<0>{}.multiply(sum, left, part, right);
}

}  // namespace sennit::attention::hopper
