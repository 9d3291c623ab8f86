// Joins the summaries of a cut sequence's pieces in order, so that all pieces can then run at once:
//   forward: S_out = M S_in + H        backward: dS_in = M^T dS_out + J
// Each result replaces its H or J. Columns of a state are independent, so a block takes a few of them.
#include "delta_rule/hopper/params.cuh"
#include "primitives/barrier.cuh"
#include "primitives/grid.cuh"
#include "tiles/runs.cuh"
#include "tiles/split_block.cuh"

namespace sennit::delta_rule::hopper {

// The block's columns of the state, transposed, by step parity, warp and lane.
using ChainShared = SplitBlock[2][8][32];
static_assert(sizeof(ChainShared) <= kChainSharedBytes && kHelperThreads == 256 && kChainColumns == 16);

// Every block has its rows and columns in the order of column_slot(), so that a lane's part of a row is contiguous.
SENNIT_DEVICE int lane_offset() { return column_slot(row_of(0)) * kHeadSize + column_slot(column_of(0)); }
constexpr int kSecondRow = 2 * kHeadSize;

SENNIT_DEVICE void read_block(Block& x, const float* own) {
  float rows[2][4];
  read_floats(rows[0], own);
  read_floats(rows[1], own + kSecondRow);
#pragma unroll
  for (int e = 0; e < 8; ++e) x[e] = rows[own_row(e)][own_column(e)];
}

// Warp w finds rows 16 w to 16 w + 15. Each step loads what the next one needs.
template <bool Backward>
SENNIT_DEVICE void chain(const ChainParams& p) {
  ChainShared& shared = shared_memory<ChainShared>();
  // Of the blocks that land on a sequence's pieces, the first takes it.
  const Segment found = p.cuts[blockIdx.x / p.heads * p.least_pieces];
  if (found.piece >= p.least_pieces || found.pieces < 3) return;
  constexpr int kDown = 16 * kHeadSize, kAlong = 16, kNextBlock = Backward ? kDown : kAlong;
  const int warp = warp_index(), lane = lane_index(), steps = found.pieces - 2;
  const int64_t start =
      (int64_t(found.cut - found.piece + (Backward ? found.pieces - 1 : 0)) * p.heads + blockIdx.x % p.heads);
  const int64_t stride = int64_t(Backward ? -p.heads : p.heads) * kStateSize;
  float* own = p.boundaries + start * kStateSize + warp * kDown + blockIdx.y * kChainColumns + lane_offset();
  const float* M = p.transitions + start * kStateSize + stride + warp * (Backward ? kAlong : kDown) + lane_offset();

  Block state, added, weights[8];
  read_block(state, own);
  read_block(added, own + stride);
#pragma unroll
  for (int i = 0; i < 8; ++i) read_block(weights[i], M + i * kNextBlock);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const bool more = step + 1 < steps;
    own += stride, M += stride;
    SplitBlock split;
    split.assign(state);
    shared[step % 2][warp][lane] = split.transposed();
#pragma unroll
    for (int e = 0; e < 8; ++e) state[e] = added[e];
    if (more) read_block(added, own + stride);
    sync_block();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const SplitBlock earlier = shared[step % 2][i][lane];
      split.assign(weights[i]);
      if (Backward) split = split.transposed();
      if (more) read_block(weights[i], M + i * kNextBlock);
      multiply(state, split, earlier);
    }
    write_floats(own, {state[0], state[1], state[4], state[5]});
    write_floats(own + kSecondRow, {state[2], state[3], state[6], state[7]});
  }
}

SENNIT_KERNEL(kHelperThreads, 2) kda_hopper_chain(SENNIT_PARAMS(ChainParams) p) {
  wait_for_previous_grid(), release_next_grid();
  if (p.backward) {
    chain<true>(p);
  } else {
    chain<false>(p);
  }
}

}  // namespace sennit::delta_rule::hopper
