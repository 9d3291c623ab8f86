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
static_assert(sizeof(ScanShared<GdnStage>) <= kGdnScanBytes && sizeof(ScanShared<KdaStage>) <= kKdaScanBytes);

template <class Stage, class Step, bool Reverse>
struct ChunkScan : StripWalk {
  ScanShared<Stage>& shared;

  SENNIT_DEVICE explicit ChunkScan(const ChunkedScanParams& params)
      : StripWalk(params, blockIdx.x, warp_index(), Reverse), shared(shared_memory<ScanShared<Stage>>()) {}

  // Starts to load what a turn needs as it begins.
  SENNIT_DEVICE void load_ahead(int turn) const {
    if (turn >= chunks) return;
    if constexpr (Stage::kCount == 2) {
      auto load = shared.stages[turn % 2].loader(p, chunk_at(turn), head);
#pragma unroll
      for (int pass = 0; pass < 8; ++pass) load(pass);
    } else {
      shared.stages[0].template load_half<Reverse, true>(p, chunk_at(turn), head);
    }
    load_source(shared.source, chunk_at(turn));
  }

  SENNIT_DEVICE void advance(Strip& state, int turn) const {
    const Span chunk = chunk_at(turn);
    Stage& stage = shared.stages[turn % Stage::kCount];
    const ResultStrip result(p.result, in, chunk, in.value_heads, head, in.value_size, strip);
    auto* saved = static_cast<typename Step::Saved*>(p.saved);
    saved =
        saved && strip < count_strips(in) ? saved + record_index(in, chunk, head) * count_strips(in) + strip : nullptr;
    store_intermediate_state(state, chunk);

    Fragment rounded[8];
    pack_all(rounded, state);
    if (saved) store_all(Step::state_of(*saved).blocks, rounded);

    Step step;
    finish_copies();
#pragma unroll
    for (int i = 0; i < 4; ++i) load_transposed(step.x[i], shared.source, i, warp);
    sync_warp();
    if constexpr (Stage::kCount == 2) {
      const Span next = chunk_at(turn + 1);
      load_source(shared.source, next);
      step.first_half(state, rounded, stage, shared.stages[(turn + 1) % 2].loader(p, next, head));
    } else {
      stage.template load_half<Reverse, false>(p, chunk, head);
      step.first_half(state, rounded, stage, [](int) {});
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
  ChunkScan<GdnStage, ForwardStep, false>(p).run();
}
SENNIT_KERNEL(kScanThreads, 2) gdn_portable_reverse(SENNIT_PARAMS(ChunkedScanParams) p) {
  ChunkScan<GdnStage, ReverseStep, true>(p).run();
}
SENNIT_KERNEL(kScanThreads, 2) kda_portable_forward(SENNIT_PARAMS(ChunkedScanParams) p) {
  ChunkScan<KdaStage, ForwardStep, false>(p).run();
}
SENNIT_KERNEL(kScanThreads, 2) kda_portable_reverse(SENNIT_PARAMS(ChunkedScanParams) p) {
  ChunkScan<KdaStage, ReverseStep, true>(p).run();
}

}  // namespace sennit::delta_rule::portable
