// The gated delta rule's two scans on an H100, for the head sizes that the fused kernels do not take. They read and
// leave what the portable ones do. A warpgroup keeps 64 rows of the fp32 [V, K] state, or of its gradient, and a fifth
// warp loads a ring of chunks.
#include "delta_rule/hopper/slabs/steps.cuh"
#include "delta_rule/recurrence/marks.cuh"
#include "tiles/transfer.cuh"

namespace sennit::delta_rule::portable {

// Only the first `stages` stages exist.
template <int Panels>
struct SlabShared {
  Mbarrier full[kMostSlabStages], used[kMostSlabStages];
  SlabStage<Panels> stages[kMostSlabStages];
  static_assert(sizeof stages[0] == kSlabStageBytes + Panels * kSlabPanelBytes && alignof(Tile) == kSlabBarrierBytes);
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

  // Calls visit(chunk, stage's number, parity of the stage's use).
  template <class Visit>
  SENNIT_DEVICE void for_turns(Visit visit) const {
#pragma unroll 1
    for (int turn = 0, slot = 0, parity = 0; turn < chunks; ++turn) {
      visit(chunk_at(turn), slot, parity);
      if (++slot == params.stages) slot = 0, parity ^= 1;
    }
  }

  SENNIT_DEVICE void load(const Span& chunk, int slot, int parity) const {
    constexpr int kRecordBytes = sizeof(Squares) + sizeof(RowFactors);
    SlabStage<Panels>& stage = shared.stages[slot];
    Mbarrier& full = shared.full[slot];
    mbarrier_wait(shared.used[slot], parity ^ 1);
    if (elect_lane()) {
      const auto load_panel = [&](Panel& to, const TensorMap& map, int first, int of_head) {
        tma_load(shared_address(&to), map, first, of_head, chunk.start, chunk.batch, full);
      };
      mbarrier_arrive_expecting(full, sizeof stage.keys + sizeof stage.source + kRecordBytes);
#pragma unroll
      for (int i = 0; i < 2 * Panels; ++i) {
        load_panel(stage.keys[i / 2].panels[i % 2], i % 2 ? params.k : params.q, i / 2 * 64, head / in.group);
      }
      load_panel(stage.source, params.source, 16 * strip, head);
      const GdnOperands* record = static_cast<const GdnOperands*>(p.operands) + record_index(in, chunk, head);
      bulk_load(shared_address(&stage.squares), record, kRecordBytes, full);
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
    for_turns([&](const Span& chunk, int slot, int parity) {
      SlabStage<Panels>& stage = shared.stages[slot];
      const ResultStrip result(p.result, in, chunk, in.value_heads, head, in.value_size, strip);
      store_intermediate_state(state, chunk);
      mbarrier_wait(shared.full[slot], parity);
      if (const int tokens = shuffle(tokens_in(chunk), 0); tokens < kPortableChunk) clear_tail(stage, tokens);
      if constexpr (Reverse) {
        slab_reverse(state, stage, warp, saved_at(chunk), result);
      } else {
        slab_forward(state, stage, warp, saved_at(chunk), result);
      }
      warp_arrive(shared.used[slot]);
    });
    store_state(state, p.last_state, span.sequence);
  }

  SENNIT_DEVICE void run() const {
    if (Reverse ? hands_over(p.marks, in, span.sequence, head) : has_own_mark(p.marks, in, span.sequence, head)) return;
    if (threadIdx.x < kMostSlabStages) {
      mbarrier_init(shared.full[threadIdx.x], 1), mbarrier_init(shared.used[threadIdx.x], kScanWarps);
      fence_async_proxy();
    }
    sync_block();
    if (warp_index() < kScanWarps) return scan();
    for_turns([&](const Span& chunk, int slot, int parity) { load(chunk, slot, parity); });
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
