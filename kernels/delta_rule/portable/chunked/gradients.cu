// dq, dk, dg and dbeta of both rules. A block takes one chunk of a key head.
#include "delta_rule/portable/chunked/gdn_gradients.cuh"
#include "delta_rule/portable/chunked/kda_gradients.cuh"
#include "delta_rule/recurrence/marks.cuh"
#include "primitives/grid.cuh"

namespace sennit::delta_rule::portable {

SENNIT_DEVICE const GdnFactors& factors_in(const GdnOperands& operands) { return operands.factors; }
SENNIT_DEVICE const TokenFactors& factors_in(const KdaOperands& operands) { return operands.tokens; }

template <class Operands>
struct ChunkTrail {
  const ChunkedGradientParams& p;
  const Span& chunk;

  template <class Factors>
  SENNIT_DEVICE const Factors& factors(int head) const {
    return factors_in(static_cast<const Operands*>(p.operands)[record_index(p.inputs, chunk, head)]);
  }
  SENNIT_DEVICE const StoredBlock* history(int head) const {
    return saved_of(static_cast<const StoredBlock*>(p.history), p.inputs, chunk, head, false);
  }
  SENNIT_DEVICE const StoredBlock* d_states(int head) const {
    return saved_of(static_cast<const StoredBlock*>(p.d_states), p.inputs, chunk, head, true);
  }
  SENNIT_DEVICE int history_gap() const { return 0; }
};

template <class Operands, class Gradients>
SENNIT_DEVICE void take_chunk(const ChunkedGradientParams& p, Gradients gradients) {
  const Recurrence& in = p.inputs;
  const int number = blockIdx.x / in.key_heads, key_head = blockIdx.x % in.key_heads;
  if (number >= total_chunks(in, p.table)) return;
  const Span chunk = chunk_span(in, p.table, number);
  if (is_marked(p.marks, in, chunk.sequence, key_head * in.group)) return;
  gradients(chunk, key_head, ChunkTrail<Operands>{p, chunk});
}

// Asks L2 for what the block that follows this one on its SM reads first. Memory would else idle while this one ends.
template <int Threads>
SENNIT_DEVICE void prefetch_successor(const ChunkedGradientParams& p) {
  const Recurrence& in = p.inputs;
  const unsigned block = blockIdx.x + p.resident;
  const int number = block / in.key_heads, key_head = block % in.key_heads, head = key_head * in.group;
  if (p.x_lines == 0 || number >= total_chunks(in, p.table)) return;
  const Span chunk = chunk_span(in, p.table, number);
  const ChunkTrail<GdnOperands> trail{p, chunk};
  const int strips = min(count_strips(in), p.x_lines);
  const auto prefetch = [](const void* start, int bytes, int first, int threads) {
#pragma unroll 1
    for (int at = 128 * first; at < bytes; at += 128 * threads) prefetch_line(static_cast<const uint8_t*>(start) + at);
  };
  const int thread = thread_index(), token = thread % kPortableChunk;
  prefetch(trail.history(head), strips * count_saved(in, false) * kBlockBytes, thread, Threads);
  prefetch(trail.d_states(head), strips * count_saved(in, true) * kBlockBytes, thread, Threads);
  prefetch(&trail.factors<GdnFactors>(head), sizeof(GdnFactors), thread, Threads);
  if (token >= tokens_in(chunk)) return;
  const int line = thread / kPortableChunk, lines = Threads / kPortableChunk, values = min(16 * strips, in.value_size);
  prefetch(row_start(p.d_o, chunk, token, head), 2 * values, line, lines);
  prefetch(row_start(p.dv, chunk, token, head), 2 * values, line, lines);
  prefetch(row_start(in.q, chunk, token, key_head), 2 * in.key_size, line, lines);
  prefetch(row_start(in.k, chunk, token, key_head), 2 * in.key_size, line, lines);
}

template <int Threads>
SENNIT_DEVICE void take_gdn_chunk(const ChunkedGradientParams& p) {
  take_chunk<GdnOperands>(p, [&](const auto&... at) {
    gdn_gradients<false, Threads / 32>(p, at..., [&] { prefetch_successor<Threads>(p); });
  });
}

SENNIT_KERNEL(kChannelThreads, 1) gdn_portable_gradients(SENNIT_PARAMS(ChunkedGradientParams) p) {
  take_gdn_chunk<kChannelThreads>(p);
}
SENNIT_KERNEL(kChannelThreads / 2, 2) gdn_portable_gradients_64(SENNIT_PARAMS(ChunkedGradientParams) p) {
  take_gdn_chunk<kChannelThreads / 2>(p);
}
SENNIT_KERNEL(kChannelThreads, 1) kda_portable_gradients(SENNIT_PARAMS(ChunkedGradientParams) p) {
  take_chunk<KdaOperands>(p, [&](const auto&... at) { kda_gradients(p, at...); });
}

}  // namespace sennit::delta_rule::portable
