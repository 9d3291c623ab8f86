// The two scans of both rules. A block walks 64 values of one head of one sequence, 64 tokens at a time. Each warp
// keeps 16 rows of the fp32 [V, K] state, or of its gradient, in its accumulators.
#include "delta_rule/portable/chunked/scan_steps.cuh"
#include "delta_rule/recurrence/marks.cuh"

namespace sennit::delta_rule::portable {

template <class Stage>
struct ScanShared {
  Panel source;  // v or do. Each warp fills its own columns, and does so again as soon as it has read them.
  Stage stages[Stage::kCount];
};
static_assert(sizeof(ScanShared<GdnStage<8>>) <= kGdnScanBytes && sizeof(ScanShared<GdnStage<16>>) <= kGdnScanBytes);
static_assert(sizeof(ScanShared<KdaStage>) <= kKdaScanBytes);

template <class Stage, class Step, bool Reverse>
struct ChunkScan : StripWalk {
  static constexpr bool kWide = Stage::kBlocks > 8;
  using Strip = Block[Stage::kBlocks];
  ScanShared<Stage>& shared;

  SENNIT_DEVICE explicit ChunkScan(const ChunkedScanParams& params)
      : StripWalk(params, blockIdx.x, warp_index(), Reverse), shared(shared_memory<ScanShared<Stage>>()) {}

  // Starts to load what a turn needs as it begins.
  SENNIT_DEVICE void load_ahead(int turn) const {
    if (turn >= chunks) return;
    if constexpr (Stage::kCount == 2) {
      shared.stages[turn % 2].load(p, chunk_at(turn), head);
    } else if constexpr (!kWide) {
      shared.stages[0].template load_half<Reverse, true>(p, chunk_at(turn), head);
    }
    load_source(shared.source, chunk_at(turn));
  }

  SENNIT_DEVICE void advance(Strip& state, int turn) const {
    const Span chunk = chunk_at(turn);
    Stage& stage = shared.stages[turn % Stage::kCount];
    const ResultStrip result(p.result, in, chunk, in.value_heads, head, in.value_size, strip);
    const SavedStrip saved = saved_at(chunk);
    if constexpr (kWide) sync_block(), stage.load(p, chunk, head);
    store_intermediate_state(state, chunk);

    // A wide state leaves no room for all of its rounded blocks.
    Fragment rounded[Stage::kBlocks];
    if (!kWide || saved.keys) pack_all(rounded, state), saved.store_state(rounded);
    const auto round = [&](Fragment& x, int c) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        x[pair] = kWide ? pack_bf16(state[c][2 * pair], state[c][2 * pair + 1]) : rounded[c][pair];
      }
    };

    Step step;
    finish_copies();
#pragma unroll
    for (int i = 0; i < 4; ++i) load_transposed(step.x[i], shared.source, i, warp);
    sync_warp();
    if constexpr (Stage::kCount == 2) {
      const Span next = chunk_at(turn + 1);
      load_source(shared.source, next);
      step.first_half(state, round, stage, shared.stages[(turn + 1) % 2].loader(p, next, head));
    } else if constexpr (kWide) {
      load_ahead(turn + 1);
      step.first_half(state, round, stage, [](int) {});
    } else {
      stage.template load_half<Reverse, false>(p, chunk, head);
      step.first_half(state, round, stage, [](int) {});
      finish_copies();
      load_ahead(turn + 1);
    }
    step.second_half(state, stage, saved, result);
  }

  SENNIT_DEVICE void run() const {
    // With the loop of is_marked() here, ptxas would schedule the forward's own 12% slower.
    if (Reverse ? hands_over(p.marks, in, span.sequence, head) : has_own_mark(p.marks, in, span.sequence, head)) return;
    load_ahead(0);
    Strip state;
    load_state(state, p.first_state, span.sequence);
#pragma unroll 1
    for (int turn = 0; turn < chunks; ++turn) advance(state, turn);
    copy_commit(), copy_wait<0>();
    store_state(state, p.last_state, span.sequence);
  }
};

SENNIT_KERNEL(kScanThreads, 2) gdn_portable_forward(SENNIT_PARAMS(ChunkedScanParams) p) {
  ChunkScan<GdnStage<8>, ForwardStep, false>(p).run();
}
SENNIT_KERNEL(kScanThreads, 2) gdn_portable_reverse(SENNIT_PARAMS(ChunkedScanParams) p) {
  ChunkScan<GdnStage<8>, ReverseStep, true>(p).run();
}
SENNIT_KERNEL(kScanThreads, 2) gdn_portable_forward_256(SENNIT_PARAMS(ChunkedScanParams) p) {
  ChunkScan<GdnStage<16>, ForwardStep, false>(p).run();
}
SENNIT_KERNEL(kScanThreads, 2) gdn_portable_reverse_256(SENNIT_PARAMS(ChunkedScanParams) p) {
  ChunkScan<GdnStage<16>, ReverseStep, true>(p).run();
}
SENNIT_KERNEL(kScanThreads, 2) kda_portable_forward(SENNIT_PARAMS(ChunkedScanParams) p) {
  ChunkScan<KdaStage, ForwardStep, false>(p).run();
}
SENNIT_KERNEL(kScanThreads, 2) kda_portable_reverse(SENNIT_PARAMS(ChunkedScanParams) p) {
  ChunkScan<KdaStage, ReverseStep, true>(p).run();
}

}  // namespace sennit::delta_rule::portable
