// Joins the summaries of a cut sequence's pieces in order, so that all pieces can then run at once:
//   forward: S_out = M S_in + H        backward: dS_in = M^T dS_out + J
// Each result replaces its H or J. Columns of a state are independent, so a block takes a few of them.
#include "delta_rule/hopper/params.cuh"
#include "primitives/barrier.cuh"
#include "tiles/fragment.cuh"

namespace sennit::delta_rule::hopper {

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
};

// The block's columns of the state, transposed, by step parity, warp and lane.
using ChainShared = SplitBlock[2][8][32];
static_assert(sizeof(ChainShared) <= kChainSharedBytes && kHelperThreads == 256 && kChainColumns == 16);

// Warp w finds rows 16 w to 16 w + 15.
template <bool Backward>
SENNIT_DEVICE void chain(const ChainParams& p) {
  ChainShared& shared = shared_memory<ChainShared>();
  const Segment first = p.cuts[blockIdx.x / p.heads];
  if (first.piece != 0 || first.pieces < 3) return;
  const int warp = warp_index(), lane = lane_index(), row = 16 * warp + row_of(0), column = column_of(0);
  const int64_t start = (int64_t(first.cut + (Backward ? first.pieces - 1 : 0)) * p.heads + blockIdx.x % p.heads);
  const int64_t stride = int64_t(Backward ? -p.heads : p.heads) * kStateSize;
  float* own = p.boundaries + start * kStateSize + row * kHeadSize + blockIdx.y * kChainColumns + column;
  const float* M =
      p.transitions + start * kStateSize + (Backward ? column * kHeadSize + row : row * kHeadSize + column);
  const auto place = [](int block, int e, bool transposed) {
    const int down = 8 * own_row(e), along = 16 * block + e / 4 * 8 + e % 2;
    return transposed ? along * kHeadSize + down : down * kHeadSize + along;
  };

  Block state;
  for (int e = 0; e < 8; ++e) state[e] = own[place(0, e, false)];
#pragma unroll 1
  for (int step = 1; step < first.pieces - 1; ++step) {
    own += stride, M += stride;
    Block weights[8];
#pragma unroll
    for (int i = 0; i < 64; ++i) weights[i / 8][i % 8] = M[place(i / 8, i % 8, Backward)];
    SplitBlock split, transposed;
    split.assign(state);
    for (int e = 0; e < 8; ++e) state[e] = own[place(0, e, false)];
    transpose(transposed.high, split.high);
    transpose(transposed.low, split.low);
    shared[step % 2][warp][lane] = transposed;
    sync_block();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const SplitBlock earlier = shared[step % 2][i][lane];
      split.assign(weights[i]);
      multiply(state, split.low, earlier.high);
      multiply(state, split.high, earlier.low);
      multiply(state, split.high, earlier.high);
    }
    for (int e = 0; e < 8; ++e) own[place(0, e, false)] = state[e];
  }
}

SENNIT_KERNEL(kHelperThreads, 2) kda_hopper_chain(SENNIT_PARAMS(ChainParams) p) {
  if (p.backward) {
    chain<true>(p);
  } else {
    chain<false>(p);
  }
}

}  // namespace sennit::delta_rule::hopper
