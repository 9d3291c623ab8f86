// A decode step whose rows have the bits of forward.cu: the same instructions on the same tiles, in the same order.
//
// That order forbids splitting the keys, so the step takes two kernels. The first finds the scores, each tile by
// itself. The second walks the tiles for 64 columns of the values, and each such block repeats the softmax.
// A block's rows are the (token, head) pairs of one key head. Each warp has eight, and a lane's second row sees
// nothing.
#include "attention/cache/judge.cuh"
#include "attention/hopper/key_tiles.cuh"
#include "attention/hopper/result.cuh"
#include "attention/hopper/ring.cuh"
#include "attention/hopper/softmax.cuh"
#include "primitives/grid.cuh"

namespace sennit::attention::hopper {

using Four = Vector<float, 4>;

template <int Step>
struct Decode {
  Work work;
  int sequence, token, head;  // the lane's row
  bool has_row;
  Four* scores;  // the lane's first of the last tile
  int tile_pitch;

  // `item` counts the key heads of this launch's sequences.
  SENNIT_DEVICE Decode(const DecodeAttentionParams& p, uint32_t item) {
    const Batch& batch = p.pass.batch;
    const uint32_t row = threadIdx.x / 4, rows = batch.queries * batch.group;
    sequence = p.first_sequence + item / batch.key_heads;
    work.walked_head = item % batch.key_heads;
    work.first_row = 0;
    const int keys = find_keys(work, p.pass.places.slots, sequence);
    set_window(work, p.pass, batch.queries, keys);
    find_seen(work, batch.queries, keys);
    tile_from_first<Step>(work);
    has_row = row < rows;
    token = row / batch.group, head = work.walked_head * batch.group + row % batch.group;
    tile_pitch = rows * (Step / 4);
    scores =
        reinterpret_cast<Four*>(p.scores) + (int64_t(item) * p.tiles * tile_pitch + row * (Step / 4) + threadIdx.x % 4);
  }

  // Tiles count from the last.
  SENNIT_DEVICE int first_key(int tile) const { return work.end - (tile + 1) * Step; }
  SENNIT_DEVICE Four& four_scores(int tile, int block) const { return scores[int64_t(tile) * tile_pitch + 4 * block]; }
};

// A block takes every `parts`-th tile of a head. One more part checks the sequence's indices.
template <Format F, int Step, int Columns>
SENNIT_DEVICE void find_scores(const DecodeAttentionParams& p) {
  using Keys = Strip<F, Step, Columns>;
  // The strip comes last, so that a launch need not have the panels that a head lacks.
  Mbarrier& full = shared_memory<Mbarrier>();
  Keys& keys = *reinterpret_cast<Keys*>(&shared_memory<uint8_t>() + alignof(Keys));
  if (threadIdx.x == 0) mbarrier_init(full, 1), fence_async_proxy();
  wait_for_previous_grid();
  release_next_grid();
  const Decode<Step> own(p, blockIdx.x);
  if (blockIdx.y == p.parts) {
    if (own.work.walked_head > 0) return;
    const bool is_refused = cache::judge(p.pass.places.slots, own.sequence, false, true);
    if (threadIdx.x == 0) p.pass.places.slots.verdicts[own.sequence] = is_refused;
    return;
  }
  const int panels = tiles_of(p.key_size, kPanelColumns), warp = warp_index(), tiles = shuffle(own.work.tiles, 0);
  const auto* pairs =
      reinterpret_cast<const uint32_t*>(cache::row_address(p.q, 2, {own.sequence, own.token}, own.head));
#pragma unroll 1
  for (int tile = blockIdx.y, n = 0; tile < tiles; tile += p.parts, ++n) {
    sync_block();
    if (warp == 0)
      load_key_tile<0>(keys, p.pass, own.work, own.first_key(tile), 0, panels, [&]() -> auto& { return full; });
    Fragment queries[Columns / 16] = {};
#pragma unroll
    for (int i = 0; i < Columns / 8; ++i) {
      if (own.has_row && 8 * i < p.key_size) queries[i / 2][i % 2 * 2] = pairs[4 * i + lane_index() % 4];
    }
    Block scores[Step / 16];
    clear(scores);
    mbarrier_wait(full, n & 1);
#pragma unroll
    for (int panel = 0; panel < Keys::kPanels; ++panel) {
      if (panel >= panels) break;
      begin_products(scores, queries);
#pragma unroll
      for (int step = 4 * panel; step < 4 * panel + 4; ++step) {
        wgmma<Step, kSumMajor, 1, F>(&scores[0][0], queries[step], keys.over_columns().descriptor(step), step);
      }
      wgmma_commit();
      end_products(scores, queries);
    }
    cap(scores, p.pass.cap_scale);
    Mask<Step, kQueries>{own.first_key(tile), 0, 2 * kUnbounded, -1}.hide(scores, own.work, {own.token, -1});
#pragma unroll
    for (int b = 0; b < Step / 16; ++b) {
      if (own.has_row) own.four_scores(tile, b) = {scores[b][0], scores[b][1], scores[b][4], scores[b][5]};
    }
  }
}

template <Format F, int Step>
struct ValueShared {
  using Values = Strip<F, Step, kPanelColumns>;
  static constexpr int kStages = kValueBytes / sizeof(Values);
  Buffers<Values, kStages> values;
  Ring<kStages> ring;
};

// The last warp loads the values, which need not wait for the scores.
template <Format F, int Step>
SENNIT_DEVICE void add_values(const DecodeAttentionParams& p) {
  constexpr int kBlocks = Step / 16;
  static_assert(sizeof(ValueShared<F, Step>) <= kValueBytes);
  auto& shared = shared_memory<ValueShared<F, Step>>();
  const ResultRows& o = p.pass.results[0];
  const uint32_t panels = tiles_of(o.size, kPanelColumns), panel = blockIdx.x % panels;
  if (threadIdx.x == 0) shared.ring.init(4), fence_async_proxy();
  const Decode<Step> own(p, blockIdx.x / panels);
  const int tiles = shuffle(own.work.tiles, 0);
  sync_block();
  if (warp_index() == 4) {
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      load_key_tile<1>(shared.values[tile], p.pass, own.work, own.first_key(tile), panel, 1,
                       [&]() -> auto& { return shared.ring.wait_empty(tile); });
    }
    return;
  }

  Four next[kBlocks];
  const auto fetch = [&](int tile) {
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      if (own.has_row && tile < tiles) next[b] = own.four_scores(tile, b);
    }
  };
  for_elements<kBlocks>([&](int b, int e) { next[b].at[e % 4] = -kInfinity; });
  wait_for_previous_grid();
  release_next_grid();
  fetch(0);
  const int32_t* verdicts = p.pass.places.slots.verdicts;
  const float sink = sink_of(p.pass, own.head, verdicts && verdicts[own.sequence]);
  Softmax<F, kBlocks> softmax = {};
  Block output[kPanelColumns / 16];
  clear(output);
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    Block scores[kBlocks];
    for_elements<kBlocks>([&](int b, int e) { scores[b][e] = own_row(e) ? -kInfinity : next[b].at[own_column(e)]; });
    fetch(tile + 1);
    if (tile == 0) softmax.choose_shifts(scores, p.pass.exp_scale);
    Fragment weights[kBlocks];
    softmax.add(weights, output, scores, p.pass.exp_scale);
    shared.ring.wait_full(tile);
    begin_products(output, weights);
    product<kAdd>(output, weights, shared.values[tile].over_rows());
    wgmma_commit();
    end_products(output, weights);
    shared.ring.release(tile);
  }

  const Batch& batch = p.pass.batch;
  const int column = panel * kPanelColumns;
  float factor;
  const float lse = softmax.finish(0, factor, p.pass.exp_scale, sink);
  uint16_t* start = row_start(o, own.sequence * batch.queries + own.token, own.head) + column;
  write_row<F>(start, o.size - column, own.has_row, output, 0, factor);
  if (p.pass.lse && own.has_row && panel == 0 && threadIdx.x % 4 == 0) {
    p.pass.lse[(own.sequence * batch.heads + own.head) * batch.queries + own.token] = lse;
  }
}

SENNIT_KERNEL(kScoreThreads, 3) attention_decode_scores(SENNIT_PARAMS(DecodeAttentionParams) p) {
  p.q.dtype == kBFloat16 ? find_scores<kBf16, kForwardStep, 192>(p) : find_scores<kFp16, kForwardStep, 192>(p);
}
SENNIT_KERNEL(kScoreThreads, 3) attention_decode_scores_256(SENNIT_PARAMS(DecodeAttentionParams) p) {
  p.q.dtype == kBFloat16 ? find_scores<kBf16, kForwardStep256, 256>(p) : find_scores<kFp16, kForwardStep256, 256>(p);
}
SENNIT_KERNEL(kValueThreads, 2) attention_decode_values(SENNIT_PARAMS(DecodeAttentionParams) p) {
  p.q.dtype == kBFloat16 ? add_values<kBf16, kForwardStep>(p) : add_values<kFp16, kForwardStep>(p);
}
SENNIT_KERNEL(kValueThreads, 2) attention_decode_values_256(SENNIT_PARAMS(DecodeAttentionParams) p) {
  p.q.dtype == kBFloat16 ? add_values<kBf16, kForwardStep256>(p) : add_values<kFp16, kForwardStep256>(p);
}

}  // namespace sennit::attention::hopper
