// What the outputs and the gradient of x have in common. A block takes a window (x) for a set of heads (y), which share
// G, and goes through them 64 channels at a time: such a slab is a state's term, summed over N, plus a product with a
// triangle of scores. The block has no pipeline of its own. Several share an SM, and hide each other's loads.
#pragma once

#include "ssd/portable/steps.cuh"
#include "ssd/squares/product.cuh"

namespace sennit::ssd::portable {

// sums += left right^T, summed over N. load_squares(column) starts to load both, once all warps are done with them.
template <class T, class Load>
SENNIT_DEVICE void multiply_along_state(Sums& sums, const ScanInputs& in, const Square<T>& left, const Square<T>& right,
                                        Load load_squares, bool first_started = false) {
#pragma unroll 1
  for (int column = 0; column < in.state_size; column += kSide) {
    if (column > 0 || !first_started) {
      sync_block();
      load_squares(column);
    }
    finish_loads();
    multiply<kAcross, kAcross>(sums, left.own_rows(), right, 0, in.state_size - column);
  }
}

// A warp's rows of G, or of its transpose.
template <class T>
SENNIT_DEVICE Kept<T> find_scores(const ScanInputs& in, const Piece<T>& piece, int group, const TokenRows& of_rows,
                                  const TokenRows& of_columns, Square<T>& left, Square<T>& right) {
  Sums sums;
  multiply_along_state(sums, in, left, right, [&](int column) {
    load(left, piece.of_group(in, of_rows, group, column));
    load(right, piece.of_group(in, of_columns, group, column));
  });
  return Kept<T>(sums);
}

}  // namespace sennit::ssd::portable
