// Stands between the choice of tokens and the pass that appends them. It hands the tokens to the host, which thus has a
// whole pass to use them and to queue the next step, and it hands the host's requests to the pass. One block does all.
#include "primitives/barrier.cuh"
#include "primitives/host.cuh"
#include "runner/params.cuh"

namespace sennit::runner {

SENNIT_KERNEL(kRelayThreads, 1) runner_relay(SENNIT_PARAMS(RelayParams) p) {
  for (int row = threadIdx.x; row < p.rows; row += kRelayThreads) {
    // One access, as each crosses the bus.
    const auto request = __builtin_bit_cast(Request, reinterpret_cast<const Vector<int32_t, 4>*>(p.requests)[row]);
    const int token = request.token < 0 ? p.tokens[row] : request.token;
    p.replies[row] = {token, p.log_probs[row]};
    p.tokens[row] = max(token, 0);
    p.slots[row] = token < 0 ? -1 : request.slot;
    p.lengths[row] = request.length;
    p.positions[row] = request.length + 1;
    if (p.table && request.slot >= 0)
      p.table[int64_t{row} * p.table_width + request.length / p.page_tokens] = request.page;
  }
  sync_block();
  if (threadIdx.x == 0) post_to_host(p.posted, 1);
}

}  // namespace sennit::runner
