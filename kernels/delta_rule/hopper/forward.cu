// KDA's forward in one pass. A block walks one head of one segment, 64 tokens at a time, with S as [K, V]:
//   P = Q W^T and A = K W^T, with the decay between their tokens      T = (I + A)^-1
//   E = T (V - Ks S)      o = Qs S + P E      S <- S * decay + Ws^T E
// Two warpgroups own channels, because gates and their sums run along tokens. Two own tokens, because the scores sum
// over channels. While the token groups work on one chunk, the channel groups prepare the next.
#include "delta_rule/hopper/forward_channels.cuh"
#include "delta_rule/hopper/forward_tokens.cuh"
#include "primitives/grid.cuh"

namespace sennit::delta_rule::hopper {

// A sequence that was cut takes two passes. In the first, its first piece runs from the true state, beside summary.cu's
// blocks for those in the middle. The chain joins them, and in the second pass all other pieces run.
template <bool General>
SENNIT_DEVICE void forward(const ScanForwardParams& p) {
  // Otherwise the summaries have waited for the table.
  if (p.pass == kOnlyPass) wait_for_previous_grid();
  release_next_grid();
  ForwardShared& shared = fixed_shared_memory<ForwardShared>();
  const Walk walk{p.segments[blockIdx.x / p.inputs.value_heads], int(blockIdx.x % p.inputs.value_heads)};
  if (!walk.scanned_in(p.pass)) {
    if (blockIdx.x == 0) wait_for_previous_grid();
    return;
  }

  if (threadIdx.x == 0) {
    shared.walk = !General || p.beta_active ? walk : walk.unless_marked(p.marks, p.inputs);
    for (int stage = 0; stage < 2; ++stage) {
      mbarrier_init(shared.inputs_loaded[stage], 1);
      mbarrier_init(shared.values_loaded[stage], 1);
      mbarrier_init(shared.measured[stage], 4);
      mbarrier_init(shared.prepared[stage], 8);
      mbarrier_init(shared.released[stage], 16);
    }
    mbarrier_init(shared.state_ready, 8);
    mbarrier_init(shared.state_read, 4);
    mbarrier_init(shared.errors_ready, 4);
    fence_async_proxy();
  }
  sync_block();

  const int warp = warp_index();
  if (warp < 8) {
    grow_registers<160>();
    run_channels(shared, p, General ? p.mode : Mode{}, warp);
  } else {
    shrink_registers<96>();
    run_tokens(shared, p, warp - 8);
  }
}

// Looking for a mark or a mode changes how ptxas orders the loops, so calls with neither get a kernel of their own.
SENNIT_KERNEL(kForwardThreads, 1) kda_hopper_forward(SENNIT_PARAMS(ScanForwardParams) p) { forward<false>(p); }
SENNIT_KERNEL(kForwardThreads, 1) kda_hopper_forward_general(SENNIT_PARAMS(ScanForwardParams) p) { forward<true>(p); }

}  // namespace sennit::delta_rule::hopper
