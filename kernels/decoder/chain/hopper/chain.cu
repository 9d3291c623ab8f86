// The projections of a few tokens in batch-invariant mode. Each result is one chain of mma along the columns, as in the
// training forward, so no two warps can share one.
//
// A warp multiplies 16 rows of the weights, eight from each half of the block's, by 8 or 16 tokens. Its operands are
// loaded 128 columns ahead, so that it only waits for its last mma. The last warp copies the weights, from before the
// wait on. A small x lies whole in shared memory, where the block may put its norm instead. A larger one comes with the
// stages.
#include "decoder/chain/norm.cuh"
#include "decoder/chain/params.cuh"
#include "decoder/product/tile.cuh"
#include "primitives/streaming.cuh"
#include "tiles/transfer.cuh"

namespace sennit::decoder {

constexpr int kLineBytes = 2 * kStepColumns, kInputBarrier = 1;

struct ChainHeader {
  Mbarrier weights[kMostStages], tokens[kMostStages], empty[kMostStages];
  alignas(16) float squares[kChainWarps][kTeamWarps];
};
static_assert(sizeof(ChainHeader) <= kChainHeaderBytes);

// A stage has a box for each half of the rows, and then one of the tokens. A box is [steps, rows, kStepColumns].
struct Chain {
  const ChainProductParams& p;
  ChainHeader& header = shared_memory<ChainHeader>();
  const int halves = p.rows > kUnitRows ? 2 : 1, half_rows = max(p.rows / 2, kUnitRows);
  const int box_bytes = 2 * p.groups * half_rows * kLineBytes;
  const int all_groups = p.product.input.columns / kChainColumns, turns = (all_groups - 1) / p.groups + 1;
  const int first_token = blockIdx.x % p.token_tiles * p.tokens;
  const RowTile<0> tile{p.product, int(blockIdx.x / p.token_tiles), p.rows};

  SENNIT_DEVICE uint8_t* whole_x() const { return reinterpret_cast<uint8_t*>(&header) + kChainHeaderBytes; }
  SENNIT_DEVICE uint32_t start(int stage) const {
    return shared_address(whole_x()) + p.x_bytes + stage * p.stage_bytes;
  }

  SENNIT_DEVICE uint8_t* place(int token, int column) const {
    return whole_x() + 2 * token * p.product.input.columns + (2 * column ^ token * 16);
  }

  SENNIT_DEVICE void request_weights(int stage, int turn) const {
    mbarrier_arrive_expecting(header.weights[stage], halves * box_bytes);
    for (int half = 0; half < halves; ++half) {
      tma_load_once(start(stage) + half * box_bytes, p.weights[tile.sibling_of(half * half_rows)], 0,
                    tile.row_of(half * half_rows), 2 * p.groups * turn, header.weights[stage]);
    }
  }

  SENNIT_DEVICE void request_tokens(int stage, int turn) const {
    mbarrier_arrive_expecting(header.tokens[stage], 2 * p.groups * p.tokens * kLineBytes);
    tma_load(start(stage) + halves * box_bytes, p.x, 0, first_token, 2 * p.groups * turn, 0, header.tokens[stage]);
  }

  // Few stages are in flight before the wait: few.cuh says why.
  SENNIT_DEVICE void copy() const {
    for (int turn = 0; turn < p.stages; ++turn) {
      if (turn >= p.ahead) mbarrier_wait(header.weights[turn - p.ahead], 0);
      request_weights(turn, turn);
    }
    Overlapped::release();
    if (turns > p.stages) Overlapped::wait();
    for (int turn = p.stages, stage = 0, parity = 0; turn < turns; ++turn) {
      mbarrier_wait(header.empty[stage], parity);
      request_weights(stage, turn);
      if (!p.x_bytes) request_tokens(stage, turn);
      if (++stage == p.stages) stage = 0, parity ^= 1;
    }
  }

  // All warps but the last call this. It has the wait for x.
  SENNIT_DEVICE void fetch_input(int warp, int threads) const {
    const ProductInput& in = p.product.input;
    const uint16_t* const x = static_cast<const uint16_t*>(in.x);
    if (!p.x_bytes) {
      if (threadIdx.x == 0) tma_prefetch(p.x, 0, first_token, 0, 0);
      Overlapped::wait();
      if (warp == 0 && elect_lane()) {
        for (int turn = 0; turn < p.stages; ++turn) request_tokens(turn, turn);
      }
      return sync_warp();
    }
    if (in.norm.weight.data) {
      const int warps = (p.team + 31) / 32, token = warp / warps;
      NormShare share(in.norm, token < in.tokens ? threadIdx.x - 32 * warps * token : p.team, p.team, in.columns);
      const uint16_t* const row = pinned(x + token * in.pitch);
      float* const own = pinned(header.squares[token] + warp % warps);
      Overlapped::wait();
      share.load(row);
      const float squares = share.squares();
      if (lane_index() == 0) *own = squares;
      sync_named(kInputBarrier, threads);
      share.store(header.squares[token], in.columns, in.norm.eps, [&](int column) { return place(token, column); });
    } else {
      Overlapped::wait();
      for (int token = 0; token < in.tokens; ++token) {
#pragma unroll 4
        for (int column = threadIdx.x * kRun; column < in.columns; column += threads * kRun)
          copy_async(shared_address(place(token, column)), x + token * in.pitch + column);
      }
      copy_commit();
      copy_wait<0>();
    }
    sync_named(kInputBarrier, threads);
  }
};

// One warp's results. Element 2 h + t of a tile's sums is of half h, and of the lane's token t.
template <int Tiles>
struct ChainWarp {
  const Chain& chain;
  const ChainProductParams& p = chain.p;
  int row, token;  // its first, in a half and in the block
  uint32_t own_weights, own_tokens[Tiles];
  int token_step;
  uint16_t* outs[2];
  float sums[Tiles][4] = {}, others[Tiles][4] = {};

  SENNIT_DEVICE ChainWarp(const Chain& of, int warp)
      : chain(of), row(warp % p.row_warps * kUnitRows), token(warp / p.row_warps * 8 * Tiles) {
    const ProductInput& in = p.product.input;
    const int lane = lane_index(), half = lane / 8 % chain.halves;
    own_weights = afresh(half * chain.box_bytes + (row + lane % 8) * kLineBytes + (lane / 16 ^ lane % 8) * 16);
    token_step = afresh(p.x_bytes ? kLineBytes : p.tokens * kLineBytes);
#pragma unroll
    for (int i = 0; i < Tiles; ++i) {
      const int own = token + 8 * i + lane % 8;
      const uint32_t staged = chain.halves * chain.box_bytes + own * kLineBytes + (lane / 8 ^ lane % 8) * 16;
      own_tokens[i] =
          afresh(p.x_bytes ? shared_address(chain.place(min(own, in.tokens - 1), lane / 8 * kRun)) : staged);
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const bool is_wide = p.product.finish == kFinishParts, has = h < chain.halves && row_of(h) < sibling(h).rows;
      const int64_t index = int64_t{token_of(0, 0)} * p.pitches[chain.tile.sibling] + row_of(h);
      outs[h] = pinned(has ? static_cast<uint16_t*>(sibling(h).out) + (index << is_wide) : nullptr);
    }
  }

  SENNIT_DEVICE const Sibling& sibling(int half) const {
    return p.product.siblings[chain.tile.sibling_of(half * chain.half_rows)];
  }
  SENNIT_DEVICE int row_of(int half) const {
    return chain.tile.row_of(half * chain.half_rows) + row + lane_index() / 4;
  }
  SENNIT_DEVICE int token_of(int tile, int t) const {
    return chain.first_token + token + 8 * tile + lane_index() % 4 * 2 + t;
  }

  // Calls visit(result, tile, element) for those that exist.
  template <class Visit>
  SENNIT_DEVICE void for_results(int halves, int words, Visit visit) const {
    const int pitch = p.pitches[chain.tile.sibling] * words;
#pragma unroll
    for (int i = 0; i < 4 * Tiles; ++i) {
      const int tile = i / 4, half = i / 2 % 2, t = i % 2;
      if (half < halves && outs[half] && token_of(tile, t) < p.product.input.tokens)
        visit(outs[half] + (8 * tile + t) * pitch, tile, i % 4);
    }
  }

  SENNIT_DEVICE void multiply() {
    Fragment weights[4][2], tokens[4][Tiles];
    const int weight_step = chain.half_rows * kLineBytes;
    uint32_t at_weights, at_tokens = 0;
    int stage = 0, parity = 0, left;
    const auto open = [&] {
      mbarrier_wait(chain.header.weights[stage], parity);
      at_weights = chain.start(stage) + own_weights, left = p.groups;
      if (!p.x_bytes) mbarrier_wait(chain.header.tokens[stage], parity), at_tokens = chain.start(stage);
    };
    const auto load = [&](int q) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        load_matrices(weights[q][i], (at_weights ^ (q % 2 * 2 + i) * 32) + q / 2 * weight_step);
#pragma unroll
      for (int i = 0; i < Tiles; ++i)
        load_matrices(tokens[q][i], (own_tokens[i] ^ q % 2 * 64) + at_tokens + q / 2 * token_step);
    };
    const auto add = [&](int q) {
#pragma unroll
      for (int i = 0; i < 2 * Tiles; ++i) {
        const int step = i / Tiles, tile = i % Tiles;
        mma(sums[tile], weights[q][step], tokens[q][tile][2 * step], tokens[q][tile][2 * step + 1]);
      }
    };
    open();
#pragma unroll
    for (int q = 0; q < 4; ++q) load(q);
#pragma unroll 1
    for (int group = 1; group < chain.all_groups; ++group) {
      const int last = stage;
      at_weights += 2 * weight_step, at_tokens += 2 * token_step;
      const bool leaves = --left == 0;
      if (leaves) {
        if (++stage == p.stages) stage = 0, parity ^= 1;
        open();
      }
#pragma unroll
      for (int q = 0; q < 4; ++q) add(q), load(q);
      if (leaves) warp_arrive(chain.header.empty[last]);
    }
#pragma unroll
    for (int q = 0; q < 4; ++q) add(q);
  }

  // The chain goes on over an adapter's ranks. In a gated tile each half has its own, to which the other gives zeros.
  SENNIT_DEVICE void adapt() {
    const int lane = lane_index();
#pragma unroll 1
    for (int turn = 0; turn <= chain.tile.gated; ++turn) {
      const Sibling& s = sibling(turn);
#pragma unroll 1
      for (int first = lane % 4 * 2; first < (s.rank + 15) / 16 * 16; first += 16) {
        Run<2> raw[4];
        uint32_t lows[Tiles][2];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int half = i % 2, rank = first + i / 2 * 8;
          if (rank < s.rank && row_of(half) < s.rows && (half == turn || !chain.tile.gated))
            raw[i].fetch(s.expander.data, int64_t{row_of(half)} * s.rank + rank, s.expander.dtype);
        }
#pragma unroll
        for (int i = 0; i < 2 * Tiles; ++i) {
          const int own = chain.first_token + token + i / 2 * 8 + lane / 4, rank = first + i % 2 * 8;
          float low[2] = {};
          if (rank < s.rank && own < p.product.input.tokens)
            read_floats(low, p.product.shrunk + own * p.product.ranks + s.first_rank + rank);
          lows[i / 2][i % 2] = pack_bf16(low[0], low[1]);
        }
        Fragment weights;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float pair[2];
          raw[i].unpack(pair, s.expander.dtype);
          weights[i] = pack_bf16(pair[0] * s.scale, pair[1] * s.scale);
        }
#pragma unroll
        for (int i = 0; i < Tiles; ++i) mma(sums[i], weights, lows[i][0], lows[i][1]);
      }
    }
  }

  SENNIT_DEVICE void finish(const float (&biases)[2]) {
#pragma unroll
    for (int i = 0; i < 4 * Tiles; ++i) sums[i / 4][i % 4] += biases[i / 2 % 2];
    const auto store_as = [&](int finish) {
      for_results(finish == kFinishGated ? 1 : 2, 1, [&](uint16_t* out, int tile, int e) {
        const float other = finish == kFinishGated ? sums[tile][e | 2] : others[tile][e];
        *out = pack_bf16(finished(finish, sums[tile][e], other, kBFloat16), 0.0f);
      });
    };
    const int finish = p.product.finish;
    if (finish == kFinishAdded) return store_as(kFinishAdded);
    if (finish == kFinishPlain) return store_as(kFinishPlain);
    if (finish == kFinishGated) return store_as(kFinishGated);
    if (finish == kFinishSquared) return store_as(kFinishSquared);
    for_results(2, 2, [&](uint16_t* out, int tile, int e) { *reinterpret_cast<float*>(out) = sums[tile][e]; });
  }
};

template <int Tiles>
SENNIT_DEVICE void multiply_chains(const ChainProductParams& p) {
  const Chain chain{p};
  const int warp = warp_index(), threads = blockDim.x - 32, warps = p.row_warps * p.tokens / (8 * Tiles);
  if (threadIdx.x < p.stages) {
    mbarrier_init(chain.header.weights[threadIdx.x], 1), mbarrier_init(chain.header.tokens[threadIdx.x], 1);
    mbarrier_init(chain.header.empty[threadIdx.x], warps);
    fence_async_proxy();
  }
  for (int i = threadIdx.x; i < kChainWarps * kTeamWarps; i += blockDim.x) chain.header.squares[0][i] = 0.0f;
  sync_block();
  if (chain.turns == p.stages) Overlapped::release();
  if (32 * warp == threads) {
    if (elect_lane()) chain.copy();
    return;
  }
  ChainWarp<Tiles> own(chain, min(warp, warps - 1));
  float biases[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Sibling& s = own.sibling(half);
    const int row = min(own.row_of(half), s.rows - 1);
    biases[half] = load_or_zero(s.bias, row);
    if (s.rank)
      prefetch_line(static_cast<const uint8_t*>(s.expander.data) +
                    int64_t{row} * s.rank * element_bytes(s.expander.dtype));
  }
  Overlapped::release();
  chain.fetch_input(warp, threads);
  if (warp >= warps) return;
  uint16_t stream[Tiles][4] = {};
  if (p.product.finish == kFinishAdded)
    own.for_results(2, 1, [&](uint16_t* out, int i, int e) { stream[i][e] = *out; });
  own.multiply();
  if (p.product.shrunk) own.adapt();
#pragma unroll
  for (int i = 0; i < 4 * Tiles; ++i) own.others[i / 4][i % 4] = low_bf16(stream[i / 4][i % 4]);
  own.finish(biases);
}

SENNIT_KERNEL(32 * kChainWarps + 32, 2) decoder_hopper_chain_8(SENNIT_PARAMS(ChainProductParams) p) {
  multiply_chains<1>(p);
}

SENNIT_KERNEL(32 * kChainWarps + 32, 1) decoder_hopper_chain_16(SENNIT_PARAMS(ChainProductParams) p) {
  multiply_chains<2>(p);
}

// A block owns a token.
SENNIT_KERNEL(layer::kTeamThreads, 1) decoder_hopper_renorm(SENNIT_PARAMS(RenormParams) renorm) {
  Overlapped::release();
  const SettleParams& p = renorm.settle;
  float* const warps = &shared_memory<float>();
  NormShare share(p.norm, threadIdx.x, renorm.team, p.columns);
  uint16_t* const stream = pinned(static_cast<uint16_t*>(p.x) + blockIdx.x * p.pitch);
  uint16_t* const out = pinned(static_cast<uint16_t*>(p.out) + int64_t{blockIdx.x} * p.columns);
  if (threadIdx.x < kTeamWarps) warps[threadIdx.x] = 0.0f;
  sync_block();

  Overlapped::wait();
  layer::Owned terms;
#pragma unroll
  for (int j = 0; j < layer::kTeamPieces; ++j) {
    if (p.splits && share.channels[j] >= 0) read_floats(terms[j], p.parts + blockIdx.x * p.columns + share.channels[j]);
  }
  share.load(stream);
#pragma unroll
  for (int j = 0; j < layer::kTeamPieces; ++j) {
    if (!p.splits || share.channels[j] < 0) continue;
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      share.u[j][i] = rounded(finished(kFinishAdded, terms[j][i], share.u[j][i], kBFloat16), kBFloat16);
    store_run(stream, share.channels[j], kBFloat16, share.u[j]);
  }
  if (!p.norm.weight.data) return;
  const float squares = share.squares();
  if (lane_index() == 0) warps[threadIdx.x / 32] = squares;
  sync_block();
  share.store(warps, p.columns, p.norm.eps, [&](int column) { return out + column; });
}

}  // namespace sennit::decoder
