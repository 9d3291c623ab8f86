// Products on the tensor cores with twice the digits of bf16.
#pragma once

#include "tiles/fragment.cuh"

namespace sennit {

// An fp32 block as the sum of two bf16 ones, which keeps 16 bits.
struct alignas(16) SplitBlock {
  Fragment high, low;

  SENNIT_DEVICE void assign(const Block& x) {
    Block rest;
    pack(high, x);
#pragma unroll
    for (int e = 0; e < 8; ++e) rest[e] = x[e] - element(high, e);
    pack(low, rest);
  }

  SENNIT_DEVICE SplitBlock transposed() const {
    SplitBlock result;
    transpose(result.high, high);
    transpose(result.low, low);
    return result;
  }
};

// sum += x y^T
SENNIT_DEVICE void multiply(Block& sum, const SplitBlock& x, const SplitBlock& y) {
  multiply(sum, x.low, y.high);
  multiply(sum, x.high, y.low);
  multiply(sum, x.high, y.high);
}

}  // namespace sennit
