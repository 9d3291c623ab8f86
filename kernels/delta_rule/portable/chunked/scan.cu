// The two scans of both rules. A block walks 64 values of one head of one sequence, 64 tokens at a time. Each warp
// keeps 16 rows of the fp32 [V, K] state, or of its gradient, in its accumulators.
#include "delta_rule/portable/chunked/scan_steps.cuh"

namespace sennit::delta_rule::portable {

template <class Stage>
struct ScanShared {
  Panel source;  // v or do. Each warp fills its own columns, and does so again as soon as it has read them.
  Stage stages[Stage::kCount];
};
static_assert(sizeof(ScanShared<GdnStage>) <= kGdnScanBytes && sizeof(ScanShared<KdaStage>) <= kKdaScanBytes);

template <class Stage, class Step, bool Reverse>
struct ChunkScan {
  const ChunkedScanParams& p;
  const Recurrence& in;
  ScanShared<Stage>& shared;
  int sequence, head, warp, strip, chunks;
  Span span;

  SENNIT_DEVICE explicit ChunkScan(const ChunkedScanParams& params)
      : p(params), in(params.inputs), shared(shared_memory<ScanShared<Stage>>()), warp(warp_index()) {
    const unsigned slabs = (count_strips(in) + kScanWarps - 1) / kScanWarps;
    strip = blockIdx.x % slabs * kScanWarps + warp;
    head = blockIdx.x / slabs % in.value_heads;
    sequence = blockIdx.x / slabs / in.value_heads;
    span = sequence_span(in, p.table, sequence);
    chunks = count_chunks(span.end - span.start);
  }

  // After the last turn a chunk has no tokens.
  SENNIT_DEVICE Span chunk_at(int turn) const {
    const int index = Reverse ? chunks - 1 - turn : turn, start = span.start + index * kPortableChunk;
    return {span.batch, start, turn < chunks ? min(start + kPortableChunk, span.end) : start, span.first_chunk + index};
  }

  // Calls visit(element, place) for the lane's part of entry `entry` in a stack of the caller's states.
  template <class T, class Visit>
  SENNIT_DEVICE void for_state(Strip& state, T* states, int entry, Visit visit) const {
    const int value = 16 * strip + row_of(0), key = column_of(0), key_stride = afresh(p.state_key_stride);
    states += (int64_t(entry) * in.value_heads + head) * (in.key_size * in.value_size);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      T* own = states + (value + 8 * row) * p.state_value_stride + key * key_stride;
      const int keys = value + 8 * row < in.value_size ? in.key_size : 0;
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        if (i / 2 * 8 < keys)
          visit(state[i / 4][i / 2 % 2 * 4 + 2 * row + i % 2], own[(i / 2 * 8 + i % 2) * key_stride]);
      }
    }
  }

  SENNIT_DEVICE void load_source(const Span& chunk) const {
    const int row = lane_index() / 2, piece = lane_index() % 2, value = 16 * strip + 8 * piece;
    const int left = value < in.value_size ? tokens_in(chunk) - row : 0;
    const uint16_t* from = row_start(p.source, chunk, row, head) + value;
#pragma unroll
    for (int i = 0; i < 4; ++i, from += 16 * p.source.token_stride) {
      copy_async(piece_address(shared.source, i, row, 2 * warp + piece), from, 16 * i < left);
    }
  }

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
    load_source(chunk_at(turn));
  }

  SENNIT_DEVICE void advance(Strip& state, int turn) const {
    const Span chunk = chunk_at(turn);
    Stage& stage = shared.stages[turn % Stage::kCount];
    const ResultStrip result(p.result, in, chunk, in.value_heads, head, in.value_size, strip);
    auto* saved = static_cast<typename Step::Saved*>(p.saved);
    saved =
        saved && strip < count_strips(in) ? saved + record_index(in, chunk, head) * count_strips(in) + strip : nullptr;
    if (!Reverse && chunk.first_chunk < p.intermediate_count) {
      for_state(state, p.intermediate_states, chunk.first_chunk,
                [](float x, uint16_t& to) { to = pack_bf16(x, 0.0f); });
    }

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
      load_source(next);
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
    load_ahead(0);
    Strip state = {};
    if (p.first_state) for_state(state, p.first_state, sequence, [](float& x, float from) { x = from; });
#pragma unroll 1
    for (int turn = 0; turn < chunks; ++turn) advance(state, turn);
    copy_commit(), copy_wait<0>();
    if (p.last_state) for_state(state, p.last_state, sequence, [](float x, float& to) { to = x; });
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
