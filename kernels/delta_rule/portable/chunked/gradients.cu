// dq, dk, dg and dbeta of both rules. A block takes one chunk of a key head.
#include "delta_rule/portable/chunked/gdn_gradients.cuh"
#include "delta_rule/portable/chunked/kda_gradients.cuh"
#include "delta_rule/portable/chunked/relay/params.cuh"
#include "delta_rule/portable/chunked/strip_walk.cuh"
#include "delta_rule/recurrence/marks.cuh"
#include "primitives/atomic.cuh"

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
SENNIT_DEVICE void take_chunk(const RelayedGradientParams& params, Gradients gradients) {
  const ChunkedGradientParams& p = params.gradients;
  const Relay& relay = params.relay;
  const Recurrence& in = p.inputs;
  const unsigned block = relay.ended ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const int number = block / in.key_heads, key_head = block % in.key_heads;
  // What follows this kernel must also follow the scan.
  if (relay.ended && block == 0) wait_for_flag(relay.ended, in.sequences * in.value_heads * count_slabs(in));
  if (number >= total_chunks(in, p.table)) return;
  const Span chunk = chunk_span(in, p.table, number);
  if (is_marked(p.marks, in, chunk.sequence, key_head * in.group)) return;
  if (relay.finished) {
    if (threadIdx.x == 0) wait_for_flag(relay.finished + block, in.group * count_slabs(in));
    sync_block();
  }
  gradients(chunk, key_head, ChunkTrail<Operands>{p, chunk});
}

template <int Warps>
SENNIT_DEVICE void take_gdn_chunk(const RelayedGradientParams& p) {
  take_chunk<GdnOperands>(p, [&](const auto&... at) { gdn_gradients<false, Warps>(p.gradients, at...); });
}

// With fewer keys several blocks share an SM, so that one sums over the values while another finishes.
SENNIT_KERNEL(kChannelThreads, 1) gdn_portable_gradients(SENNIT_PARAMS(RelayedGradientParams) p) {
  take_gdn_chunk<8>(p);
}
SENNIT_KERNEL(192, 2) gdn_portable_gradients_96(SENNIT_PARAMS(RelayedGradientParams) p) { take_gdn_chunk<6>(p); }
SENNIT_KERNEL(128, 3) gdn_portable_gradients_64(SENNIT_PARAMS(RelayedGradientParams) p) { take_gdn_chunk<4>(p); }
SENNIT_KERNEL(kChannelThreads, 1) kda_portable_gradients(SENNIT_PARAMS(RelayedGradientParams) p) {
  take_chunk<KdaOperands>(p, [&](const auto&... at) { kda_gradients(p.gradients, at...); });
}

}  // namespace sennit::delta_rule::portable
