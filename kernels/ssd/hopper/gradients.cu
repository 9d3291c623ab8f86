// The gradients of B, C and the steps, from the checkpoints S and dS that the two scans left at every 128 tokens.
//   G = C B^T      dG = sum_h (dY X^T) * L * d      dC = dG B + sum_h e * (dY S)      dB = dG^T C + sum_h w d * (X dS)
// A block takes one window of one group and visits its heads in order, so the sums over heads stay in registers and
// need no atomics. They fit for 64 tokens and 128 of the N columns, so a window's halves are two blocks, or four for
// the widest state. Those are neighbours, and find each other's tiles in the L2 cache.
#include "ssd/hopper/gradients_copies.cuh"
#include "ssd/hopper/gradients_keys.cuh"
#include "ssd/hopper/gradients_pairs.cuh"

namespace sennit::ssd::hopper {

SENNIT_DEVICE Job first_job(const SsdGradientParams& p) {
  const Sizes& sizes = p.sizes;
  uint32_t rest = blockIdx.x;
  const auto take = [&](uint32_t count) {
    const int index = rest % count;
    rest /= count;
    return index;
  };
  Job job;
  job.share = take(sizes.shares), job.half = job.share % 2, job.first_slice = job.share - job.half;
  job.part = take(p.parts), job.group = take(sizes.heads / sizes.group);
  job.window = take(sizes.windows), job.row = rest;
  const int slabs = sizes.group * sizes.slabs, skipped = slabs * job.part / p.parts;
  job.first_slab = job.group * slabs + skipped, job.slabs = slabs * (job.part + 1) / p.parts - skipped;
  enter_run(job, p, job.window * kWindow);
  return job;
}

template <int Slices>
SENNIT_DEVICE void gradients(const SsdGradientParams& p) {
  GradientShared<Slices>& shared = fixed_shared_memory<GradientShared<Slices>>();
  if (threadIdx.x == 32) shared.job = first_job(p);
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < kGradientStages; ++stage) {
      mbarrier_init(shared.loaded[stage], 1);
      mbarrier_init(shared.ready[stage], 1);
      mbarrier_init(shared.done[stage], kWorkers / 32);
    }
    mbarrier_init(shared.keys_loaded, 1);
    fence_async_proxy();
  }
  sync_block();

  const int warp = warp_index();
  if (warp < 4) {
    grow_registers<136>();
    for_runs(shared, p, [&](int run, int turn) { work_on_pairs(shared, p, run, turn, warp); });
  } else if (warp < 8) {
    grow_registers<136>();
    for_runs(shared, p, [&](int run, int turn) { work_on_keys<false>(shared, p, run, turn, warp - 4); });
  } else if (warp < 12) {
    grow_registers<176>();
    for_runs(shared, p, [&](int run, int turn) { work_on_keys<true>(shared, p, run, turn, warp - 8); });
  } else {
    shrink_registers<64>();
    for_runs(shared, p, [&](int, int turn) { copy_run(shared, p, turn, warp - 12); });
  }
}

SENNIT_KERNEL(kGradientThreads, 1) ssd_hopper_gradients_64(SENNIT_PARAMS(SsdGradientParams) p) { gradients<1>(p); }
SENNIT_KERNEL(kGradientThreads, 1) ssd_hopper_gradients(SENNIT_PARAMS(SsdGradientParams) p) { gradients<2>(p); }

}  // namespace sennit::ssd::hopper
