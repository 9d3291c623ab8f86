// The projections of up to a few hundred tokens that share an input, in bf16, with the small step after them.
//
// A block owns 64 or 128 rows of the weights over one split of their columns, and each of its warpgroups 64 tokens. The
// last warp copies. It asks for the first stages' weights before the wait, and for their tokens after it.
#include "decoder/product/tile.cuh"
#include "primitives/streaming.cuh"
#include "tiles/product.cuh"

namespace sennit::decoder {

constexpr int kManyThreads = 128 * kMostGroups + 32;

// The stages follow it, each with the weights and then a panel for each warpgroup.
struct ManyHeader {
  Mbarrier full[kMostStages];
  Mbarrier empty[kMostStages];
};
static_assert(sizeof(ManyHeader) <= kManyHeaderBytes);

template <int Rows>
struct Ring {
  static constexpr int kWeightBytes = Rows * 2 * kStepColumns;
  ManyHeader& header;
  int groups;
  int stages;
  int stage = 0;
  int parity = 0;

  SENNIT_DEVICE int stage_bytes() const { return kWeightBytes + groups * sizeof(Panel); }
  SENNIT_DEVICE uint32_t weights() const { return shared_address(&header) + kManyHeaderBytes + stage * stage_bytes(); }
  SENNIT_DEVICE uint32_t tokens(int group) const { return weights() + kWeightBytes + group * sizeof(Panel); }
  SENNIT_DEVICE void advance() {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

template <int Rows>
SENNIT_DEVICE void copy_steps(const ManyParams& p, const RowTile<Rows>& tile, Ring<Rows> ring, int token, int first,
                              int end) {
  const auto for_boxes = [&](auto use) {
#pragma unroll
    for (int slot = 0; slot < Rows; slot += kBoxRows) use(slot, p.weights[tile.sibling_of(slot)], tile.row_of(slot));
  };
  const auto request_weights = [&](int column) {
    Mbarrier& full = ring.header.full[ring.stage];
    mbarrier_arrive_expecting(full, ring.stage_bytes());
    for_boxes([&](int slot, const TensorMap& map, int row) {
      tma_load_once(ring.weights() + slot * 2 * kStepColumns, map, column, row, 0, full);
    });
  };
  const int filled = min(end, first + ring.stages * kStepColumns);
  for (int column = first; column < filled; column += kStepColumns, ++ring.stage) request_weights(column);
  Overlapped::wait();
  ring.stage = 0;
  for (int column = first; column < end; column += kStepColumns, ring.advance()) {
    if (column >= filled) {
      mbarrier_wait(ring.header.empty[ring.stage], ring.parity ^ 1);
      request_weights(column);
    }
    for (int group = 0; group < ring.groups; ++group) {
      tma_load(ring.tokens(group), p.x, column, token + group * kGroupTokens, 0, 0, ring.header.full[ring.stage]);
    }
  }
}

// A lane has two neighbouring rows of each unit, for two tokens. The weights have an even number of rows.
template <int Finish, int Rows>
SENNIT_DEVICE void store_sums(const Product& p, const RowTile<Rows>& tile, const float* sums, int first_token) {
  constexpr int kUnits = Rows / kUnitRows / (Finish == kFinishGated ? 2 : 1);
  const Sibling& sibling = p.siblings[tile.sibling];
  const int first_row = tile.first_row + lane_index() % 4 * 2;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = first_token + lane_index() / 4 + 8 * half;
    const int64_t start = (int64_t{blockIdx.z} * p.input.tokens + token) * sibling.rows + first_row;
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      if (token >= p.input.tokens || first_row + unit * kUnitRows >= sibling.rows) continue;
      const float *own = sums + 4 * unit + 2 * half, *up = own + (Finish == kFinishGated ? 4 * kUnits : 0);
      const float pair[2] = {finished(Finish, own[0], up[0], kBFloat16), finished(Finish, own[1], up[1], kBFloat16)};
      store_run(sibling.out, start + unit * kUnitRows, Finish == kFinishParts ? kFloat32 : kBFloat16, pair);
    }
  }
}

template <int Rows>
SENNIT_DEVICE void add_biases(const Product& p, const RowTile<Rows>& tile, float* sums) {
  if (!p.siblings[tile.sibling].bias.data && !(tile.gated && p.siblings[1].bias.data)) return;
#pragma unroll
  for (int i = 0; i < Rows / 4; ++i) {
    const Sibling& sibling = p.siblings[tile.sibling_of(i / 2 * kUnitRows)];
    const int row = tile.row_of(i / 2 * kUnitRows) + lane_index() % 4 * 2 + i % 2;
    const float bias = load_or_zero(sibling.bias, min(row, sibling.rows - 1));
    sums[i / 2 * 4 + i % 2] += bias;
    sums[i / 2 * 4 + i % 2 + 2] += bias;
  }
}

template <int Rows>
SENNIT_DEVICE void multiply_many(const ManyParams& many) {
  const Product& p = many.product;
  const int warp = warp_index(), groups = blockDim.x / 128,
            token_tiles = (p.input.tokens - 1) / (groups * kGroupTokens) + 1;
  const RowTile<Rows> tile(p, blockIdx.x / token_tiles);
  const int token = blockIdx.x % token_tiles * groups * kGroupTokens, first = blockIdx.z * p.split_steps * kStepColumns;
  const int end = min(first + p.split_steps * kStepColumns, p.input.columns);
  Ring<Rows> ring{shared_memory<ManyHeader>(), groups, many.stages};
  if (threadIdx.x < many.stages) {
    mbarrier_init(ring.header.full[threadIdx.x], 1);
    mbarrier_init(ring.header.empty[threadIdx.x], 4 * groups);
    fence_async_proxy();
  }
  sync_block();
  Overlapped::release();
  if (p.shrunk) prefetch_expanders(p, tile);
  if (warp == 4 * groups) {
    if (elect_lane()) copy_steps(many, tile, ring, token, first, end);
    return;
  }

  Block blocks[Rows / 16];
  float* const sums = &blocks[0][0];
  int column = first, last = 0;
  do {
    mbarrier_wait(ring.header.full[ring.stage], ring.parity);
    wgmma_fence();
    const Operand<kSumMajor> x{ring.tokens(warp / 4)}, weights{ring.weights()};
#pragma unroll
    for (int step = 0; step < kStepColumns / 16; ++step) {
      wgmma<Rows, kSumMajor, kSumMajor>(sums, x.descriptor(step), weights.descriptor(step), step || column > first);
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (column > first) mbarrier_arrive_for_warp(ring.header.empty[last], lane_index() == 0);
    last = ring.stage;
    ring.advance();
  } while ((column += kStepColumns) < end);
  end_products(blocks);
  Overlapped::wait();
  if (p.shrunk && blockIdx.z == 0) {
#pragma unroll
    for (int slot = 0; slot < Rows; slot += Rows / 2) {
      const Sibling& sibling = p.siblings[tile.sibling_of(slot)];
      expand<Rows / 16, Rows / 64 + 1, true>(sums + slot / 2, p, sibling, token + 16 * warp, tile.row_of(slot),
                                             kBFloat16);
    }
  }
  if (blockIdx.z == 0) add_biases(p, tile, sums);
  if (p.finish == kFinishParts) return store_sums<kFinishParts>(p, tile, sums, token + 16 * warp);
  if (p.finish == kFinishGated) return store_sums<kFinishGated>(p, tile, sums, token + 16 * warp);
  if (p.finish == kFinishSquared) return store_sums<kFinishSquared>(p, tile, sums, token + 16 * warp);
  store_sums<kFinishPlain>(p, tile, sums, token + 16 * warp);
}

SENNIT_KERNEL(kManyThreads, 2) decoder_hopper_many_64(SENNIT_PARAMS(ManyParams) p) { multiply_many<64>(p); }

SENNIT_KERNEL(kManyThreads, 1) decoder_hopper_many_128(SENNIT_PARAMS(ManyParams) p) { multiply_many<128>(p); }

}  // namespace sennit::decoder
