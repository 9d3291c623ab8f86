// The gated delta rule's two scans on an H100, for the head sizes that the fused kernels do not take. They read and
// leave what the portable ones do. A warpgroup keeps 64 rows of the fp32 [V, K] state, or of its gradient, and a fifth
// warp loads a ring of chunks and stores their results.
#include "delta_rule/hopper/slabs/steps.cuh"
#include "delta_rule/recurrence/marks.cuh"
#include "primitives/atomic.cuh"
#include "primitives/grid.cuh"

namespace sennit::delta_rule::portable {

// Only the first `stages` stages exist.
template <int Panels>
struct SlabShared {
  Mbarrier full[kMostSlabStages], used[kMostSlabStages];
  StoredBlock outgoing[kScanWarps][4 * Panels + kErrorBlocks];
  SlabStage<Panels> stages[kMostSlabStages];
  static_assert(sizeof stages[0] == kSlabStageBytes + Panels * kSlabPanelBytes);
  static_assert(alignof(Tile) + sizeof outgoing == kSlabFixedBytes + Panels * kSlabFixedPanelBytes);
};

template <int Panels, bool Reverse>
struct SlabScan : StripWalk {
  static constexpr int kTailBarrier = 1;
  const SlabScanParams& params;
  SlabShared<Panels>& shared;

  SENNIT_DEVICE explicit SlabScan(const SlabScanParams& all)
      : StripWalk(all.scan, blockIdx.x, warp_index() % kScanWarps, Reverse),
        params(all),
        shared(fixed_shared_memory<SlabShared<Panels>>()) {}

  SENNIT_DEVICE bool relays() const { return Reverse && params.relay.finished; }

  SENNIT_DEVICE void announce(int turn) const {
    count_on_flag(params.relay.finished + int64_t(chunk_at(turn).first_chunk) * in.key_heads + head / in.group);
  }

  // Calls visit(turn, stage, its two barriers, the parity of their phase).
  template <class Visit>
  SENNIT_DEVICE void for_turns(int turns, Visit visit) const {
#pragma unroll 1
    for (int turn = 0, slot = 0, parity = 0; turn < turns; ++turn) {
      visit(turn, shared.stages[slot], shared.full[slot], shared.used[slot], parity);
      if (++slot == params.stages) slot = 0, parity ^= 1;
    }
  }

  SENNIT_DEVICE void store_result(const Span& chunk, const Panel& result) const {
    if (const int tokens = shuffle(tokens_in(chunk), 0); tokens < kPortableChunk) {
      const int64_t row = dense_index(in, chunk.batch, chunk.start, in.value_heads, head);
      store_corner(p.result + row * in.value_size + 16 * strip, in.value_heads * in.value_size, result, tokens,
                   in.value_size - 16 * strip);
    } else if (elect_lane()) {
      tma_store(params.result, 16 * strip, head, chunk.start, chunk.batch, shared_address(&result));
      store_commit();
    }
    sync_warp();
  }

  SENNIT_DEVICE void load(const Span& chunk, SlabStage<Panels>& stage, Mbarrier& full) const {
    constexpr int kRecordBytes = sizeof(Squares) + sizeof(RowFactors);
    if (elect_lane()) {
      const auto load_panel = [&](Panel& to, const TensorMap& map, int first, int of_head) {
        tma_load(shared_address(&to), map, first, of_head, chunk.start, chunk.batch, full);
      };
      mbarrier_arrive_expecting(full, sizeof stage.keys + kRecordBytes);
#pragma unroll
      for (int i = 0; i < 2 * Panels; ++i) {
        load_panel(stage.keys[i / 2].panels[i % 2], i % 2 ? params.k : params.q, i / 2 * 64, head / in.group);
      }
      const GdnOperands* record = static_cast<const GdnOperands*>(p.operands) + record_index(in, chunk, head);
      bulk_load(shared_address(&stage.squares), record, kRecordBytes, full);
      store_wait<0>();
      mbarrier_arrive_expecting(full, sizeof stage.source), load_panel(stage.source, params.source, 16 * strip, head);
    }
    sync_warp();
  }

  // The rows after a packed sequence are another's, and may be NaN.
  SENNIT_DEVICE void clear_tail(SlabStage<Panels>& stage, int tokens) const {
    for (Tile& tile : stage.keys) clear_rows(tile, tokens, kPortableChunk, thread_index(), kScanThreads);
    clear_last_rows(stage.source, tokens, thread_index(), kScanThreads);
    fence_async_proxy();
    sync_named(kTailBarrier, kScanThreads);
  }

  SENNIT_DEVICE void scan() const {
    Block state[4 * Panels];
    load_state(state, p.first_state, span.sequence);
    StripSaver<4 * Panels> saver{shared.outgoing[warp], saved_at(chunk_at(0)), relays()};
    const int step = (Reverse ? -1 : 1) * in.value_heads * count_strips(in) * count_saved(in, Reverse);
    const int tail = shuffle((span.end - span.start) % kPortableChunk, 0);
    for_turns(chunks, [&](int turn, SlabStage<Panels>& stage, Mbarrier& full, Mbarrier& used, int parity) {
      if (p.intermediate_count > 0) store_intermediate_state(state, chunk_at(turn));
      mbarrier_wait(full, parity);
      if (tail > 0 && turn == (Reverse ? 0 : chunks - 1)) clear_tail(stage, tail);
      if constexpr (Reverse) {
        slab_reverse(state, stage, warp, saver);
      } else {
        slab_forward(state, stage, warp, saver);
      }
      warp_publish(used);
      saver.to.blocks += step;
    });
    store_state(state, p.last_state, span.sequence);
  }

  SENNIT_DEVICE void serve() const {
    const int stages = params.stages;
    for_turns(chunks + stages, [&](int turn, SlabStage<Panels>& stage, Mbarrier& full, Mbarrier& used, int parity) {
      if (turn >= stages) {
        mbarrier_wait(used, parity ^ 1);
        if (relays()) store_finish(), fence_async_global();
        store_result(chunk_at(turn - stages), stage.source);
      }
      if (turn < chunks) load(chunk_at(turn), stage, full);
      if (relays() && turn > stages && lane_index() == 0) announce(turn - stages - 1);
      sync_warp();
    });
  }

  SENNIT_DEVICE void run() const {
    if (relays()) release_next_grid();
    const bool skips =
        Reverse ? hands_over(p.marks, in, span.sequence, head) : has_own_mark(p.marks, in, span.sequence, head);
    if (threadIdx.x < kMostSlabStages) {
      mbarrier_init(shared.full[threadIdx.x], 2), mbarrier_init(shared.used[threadIdx.x], kScanWarps);
      fence_async_proxy();
    }
    sync_block();
    if (!skips) warp_index() < kScanWarps ? scan() : serve();
    store_wait<0>();
    if (!relays()) return;
    store_finish(), fence_async_global();
    sync_block();
    if (threadIdx.x != 0) return;
    if (chunks > 0) announce(chunks - 1);
    count_on_flag(params.relay.ended);
  }
};

// The number in a name is the most keys that the kernel takes.
SENNIT_KERNEL(kSlabThreads, 2) gdn_slab_forward_64(SENNIT_PARAMS(SlabScanParams) p) { SlabScan<1, false>(p).run(); }
SENNIT_KERNEL(kSlabThreads, 2) gdn_slab_reverse_64(SENNIT_PARAMS(SlabScanParams) p) { SlabScan<1, true>(p).run(); }
SENNIT_KERNEL(kSlabThreads, 1) gdn_slab_forward_128(SENNIT_PARAMS(SlabScanParams) p) { SlabScan<2, false>(p).run(); }
SENNIT_KERNEL(kSlabThreads, 1) gdn_slab_reverse_128(SENNIT_PARAMS(SlabScanParams) p) { SlabScan<2, true>(p).run(); }
SENNIT_KERNEL(kSlabThreads, 1) gdn_slab_forward_256(SENNIT_PARAMS(SlabScanParams) p) { SlabScan<4, false>(p).run(); }
SENNIT_KERNEL(kSlabThreads, 1) gdn_slab_reverse_256(SENNIT_PARAMS(SlabScanParams) p) { SlabScan<4, true>(p).run(); }

}  // namespace sennit::delta_rule::portable
