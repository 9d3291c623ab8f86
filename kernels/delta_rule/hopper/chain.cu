// Joins the summaries of a cut sequence's pieces in order, so that all pieces can then run at once:
//   forward: S_out = M S_in + H        backward: dS_in = M^T dS_out + J
// Each result replaces its H or J. Columns of a state are independent, so a block takes a few of them.
#include "delta_rule/hopper/params.cuh"
#include "primitives/barrier.cuh"
#include "primitives/grid.cuh"
#include "tiles/runs.cuh"
#include "tiles/split_block.cuh"

namespace sennit::delta_rule::hopper {

// The block's columns of the state, transposed, by step parity, part, warp and lane.
constexpr int kMostParts = kChainColumns / 16;
using ChainShared = SplitBlock[2][kMostParts][8][32];
static_assert(sizeof(ChainShared) <= kChainSharedBytes && kHelperThreads == 256);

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
template <bool Backward, int Parts>
SENNIT_DEVICE void chain(const ChainParams& p) {
  ChainShared& shared = shared_memory<ChainShared>();
  // Of the blocks that land on a sequence's pieces, the first takes it.
  const Segment* entry = p.cuts + blockIdx.x / p.heads * p.least_pieces;
  prefetch_line(entry);
  wait_for_previous_grid(), release_next_grid();
  const Segment found = *entry;
  if (found.piece >= p.least_pieces || found.pieces < 3) return;
  constexpr int kDown = 16 * kHeadSize, kAlong = 16, kNextBlock = Backward ? kDown : kAlong;
  const int warp = warp_index(), lane = lane_index(), steps = found.pieces - 2;
  const int64_t start =
      (int64_t(found.cut - found.piece + (Backward ? found.pieces - 1 : 0)) * p.heads + blockIdx.x % p.heads);
  const int64_t stride = int64_t(Backward ? -p.heads : p.heads) * kStateSize;
  float* own = p.boundaries + start * kStateSize + warp * kDown + blockIdx.y * Parts * kAlong + lane_offset();
  const float* M = p.transitions + start * kStateSize + stride + warp * (Backward ? kAlong : kDown) + lane_offset();

  Block state[Parts], added[Parts], weights[8];
#pragma unroll
  for (int c = 0; c < Parts; ++c)
    read_block(state[c], own + c * kAlong), read_block(added[c], own + stride + c * kAlong);
#pragma unroll
  for (int i = 0; i < 8; ++i) read_block(weights[i], M + i * kNextBlock);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const bool more = step + 1 < steps;
    own += stride, M += stride;
    SplitBlock split;
#pragma unroll
    for (int c = 0; c < Parts; ++c) {
      split.assign(state[c]);
      shared[step % 2][c][warp][lane] = split.transposed();
#pragma unroll
      for (int e = 0; e < 8; ++e) state[c][e] = added[c][e];
      if (more) read_block(added[c], own + stride + c * kAlong);
    }
    sync_block();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      split.assign(weights[i]);
      if (Backward) split = split.transposed();
      if (more) read_block(weights[i], M + i * kNextBlock);
#pragma unroll
      for (int c = 0; c < Parts; ++c) {
        const SplitBlock earlier = shared[step % 2][c][i][lane];
        multiply(state[c], split, earlier);
      }
    }
#pragma unroll
    for (int c = 0; c < Parts; ++c) {
      const Block& x = state[c];
      write_floats(own + c * kAlong, {x[0], x[1], x[4], x[5]});
      write_floats(own + c * kAlong + kSecondRow, {x[2], x[3], x[6], x[7]});
    }
  }
}

// The grid says how many columns a block takes: kChainColumns, or 16.
template <bool Backward>
SENNIT_DEVICE void chain(const ChainParams& p) {
  if (gridDim.y * kChainColumns == kHeadSize) {
    chain<Backward, kMostParts>(p);
  } else {
    chain<Backward, 1>(p);
  }
}

SENNIT_KERNEL(kHelperThreads, 1) kda_hopper_chain(SENNIT_PARAMS(ChainParams) p) { chain<false>(p); }
SENNIT_KERNEL(kHelperThreads, 1) kda_hopper_chain_backward(SENNIT_PARAMS(ChainParams) p) { chain<true>(p); }

}  // namespace sennit::delta_rule::hopper
