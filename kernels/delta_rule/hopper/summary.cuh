// What a piece of a sequence does to the [K, V] state: S_out = M S_in + H. Both are found from the piece's last chunk
// to its first, with M as the transition of the chunks so far:
//   U = M Ws^T T      H <- H + U V      M <- M * decay - U Ks
// Scanning forwards would take a chain of products for each. Here H only gathers, and never leaves the accumulators.
// Each of eight warps owns 16 rows of both, and no warp waits for another.
#pragma once

#include "delta_rule/activations.cuh"
#include "delta_rule/hopper/chunk.cuh"
#include "delta_rule/hopper/state.cuh"
#include "tiles/elements.cuh"
#include "tiles/product.cuh"

namespace sennit::delta_rule::hopper {

struct Summary {
  Block M[8], H[8] = {};

  SENNIT_DEVICE explicit Summary(int warp) {
#pragma unroll
    for (int i = 0; i < 64; ++i) M[i / 8][i % 8] = i / 8 == warp && row_of(i % 8) == column_of(i % 8) ? 1.0f : 0.0f;
  }

  // `chunk` has the operands, and the factors that they lack.
  template <class Chunk>
  SENNIT_DEVICE void step(const Chunk& chunk) {
    Block sum[4];
    Fragment x[4], y[4];
    // Half of the channels at a time, since the registers hold no more.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < 4; ++i) pack(x[i], M[4 * half + i]);
      begin_products(x);
      half ? product<kAdd>(sum, x, chunk.writes(1)) : product<kAssign>(sum, x, chunk.writes(0));
      wgmma_commit();
      end_products(sum);
      // Without this wait's branch here, ptxas would round both halves at once.
      if (half == 0) chunk.wait_for_values();
    }
#pragma unroll
    for (int c = 0; c < 4; ++c) chunk.pack_written(x[c], sum[c], c);
    pin(x);
    chunk.decay(M);
    begin_products(x, M);
    product<kAssign>(sum, x, over_rows(chunk.inverse()));
    wgmma_commit();
    end_products(sum);
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      pack(x[c], sum[c]);
      if constexpr (Chunk::kWeighsReads) chunk.pack_read(y[c], sum[c], c);
    }
    if constexpr (Chunk::kWeighsReads) pin(y);
    begin_products(x, M, H);
    product<kSubtract>(M, Chunk::kWeighsReads ? y : x, chunk.reads());
    product<kAdd>(H, x, chunk.values());
    wgmma_commit();
    end_products(M, H);
  }

  SENNIT_DEVICE void store(float* transitions, float* boundaries, int64_t index, int warp) const {
    store_state(own_state(boundaries, index), warp, H);
    store_state(own_state(transitions, index), warp, M);
  }
};

// Whether the walk's first tokens have a b above 1, which leaves its head to the precise kernels. A whole warp asks.
SENNIT_DEVICE bool starts_large(const Walk& walk, const Marks& marks, const Recurrence& in) {
  if (!marks.heads) return false;
  const int64_t index = walk.offset(in.beta, 0) + min(lane_index(), walk.segment.length - 1) * in.beta.token_stride;
  return ballot(
      needs_mark(marks, activate_beta(load_float(in.beta.data, index, in.beta.dtype), in.beta_ceiling).value));
}

// Whether a block with an entry of the table of cuts finds a summary: only the pieces in the middle have one. The
// others zero their transition, since that may lie on a tape. For the same reason no mark counts that another block may
// set.
SENNIT_DEVICE bool takes_summary(const Walk& walk, const Marks& marks, const Recurrence& in, float* transitions) {
  if (!walk.first() && !walk.last() && !starts_large(walk, marks, in)) return true;
  auto* own = reinterpret_cast<Vector<float, 4>*>(transitions + int64_t(blockIdx.x) * kStateSize);
#pragma unroll 1
  for (int i = threadIdx.x; i < kStateSize / 4; i += kForwardThreads) own[i] = {};
  return false;
}

}  // namespace sennit::delta_rule::hopper
