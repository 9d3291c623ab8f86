// dq, dk, dg and dbeta of both rules. A block takes one chunk of a key head.
#include "delta_rule/portable/chunked/gdn_gradients.cuh"
#include "delta_rule/portable/chunked/kda_gradients.cuh"
#include "delta_rule/recurrence/marks.cuh"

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
  SENNIT_DEVICE int64_t first_strip(int head) const {
    return record_index(p.inputs, chunk, head) * count_strips(p.inputs);
  }
  SENNIT_DEVICE auto history(int head) const { return static_cast<const StripHistory*>(p.history) + first_strip(head); }
  SENNIT_DEVICE auto d_states(int head) const { return static_cast<const StripState*>(p.d_states) + first_strip(head); }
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

SENNIT_KERNEL(kChannelThreads, 1) gdn_portable_gradients(SENNIT_PARAMS(ChunkedGradientParams) p) {
  take_chunk<GdnOperands>(p, [&](const auto&... at) { gdn_gradients<false>(p, at...); });
}
SENNIT_KERNEL(kChannelThreads, 1) kda_portable_gradients(SENNIT_PARAMS(ChunkedGradientParams) p) {
  take_chunk<KdaOperands>(p, [&](const auto&... at) { kda_gradients(p, at...); });
}

}  // namespace sennit::delta_rule::portable
