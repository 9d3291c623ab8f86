// KDA's forward in one pass. A block walks one head of one segment, 64 tokens at a time, with S as [K, V]:
//   P = Q W^T and A = K W^T, with the decay between their tokens      T = (I + A)^-1
//   E = T (V - Ks S)      o = Qs S + P E      S <- S * decay + Ws^T E
// Two warpgroups own channels, because gates and their sums run along tokens. Two own tokens, because the scores sum
// over channels. While the token groups work on one chunk, the channel groups prepare the next.
#include "delta_rule/hopper/forward_channels.cuh"
#include "delta_rule/hopper/forward_tokens.cuh"
#include "primitives/grid.cuh"

namespace sennit::delta_rule::hopper {

template <bool SkipsMarked>
SENNIT_DEVICE void forward(const ScanForwardParams& p) {
  wait_for_previous_grid(), release_next_grid();
  ForwardShared& shared = fixed_shared_memory<ForwardShared>();
  const Walk walk{p.segments[blockIdx.x / p.inputs.value_heads], int(blockIdx.x % p.inputs.value_heads)};
  const Job job = job_of(p);
  // Nothing follows the last piece, and the first one starts from the true state.
  if (walk.segment.pieces == 0 || (p.summarize && walk.last()) || (job == Job::kTransition && walk.first())) return;

  if (threadIdx.x == 0) {
    shared.walk = !SkipsMarked || p.beta_active ? walk : walk.unless_marked(p.marks, p.inputs);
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
    run_channels(shared, p, warp);
  } else {
    shrink_registers<96>();
    run_tokens(shared, p, warp - 8);
  }
}

// Looking for a mark changes how ptxas orders the loops, so calls that can have none get a kernel without it.
SENNIT_KERNEL(kForwardThreads, 1) kda_hopper_forward(SENNIT_PARAMS(ScanForwardParams) p) { forward<false>(p); }
SENNIT_KERNEL(kForwardThreads, 1) kda_hopper_forward_skipping(SENNIT_PARAMS(ScanForwardParams) p) { forward<true>(p); }

}  // namespace sennit::delta_rule::hopper
