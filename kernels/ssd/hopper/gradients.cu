// The gradients of B, C and the steps, from the checkpoints S and dS that the two scans left at every 128 tokens.
//   G = C B^T      dG = sum_h (dY X^T) * L * d      dC = dG B + sum_h e * (dY S)      dB = dG^T C + sum_h w d * (X dS)
// A block takes one window of one group and visits its heads in order, so the sums over heads stay in registers and
// need no atomics. Every term is a sum over the N columns, so a block takes only 64 of them: the sums for 128 would not
// fit. Blocks that differ only in their slice are neighbours, and find each other's X and dY in the L2 cache.
#include "ssd/hopper/gradients_copies.cuh"
#include "ssd/hopper/gradients_workers.cuh"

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
  job.slice = take(sizes.slices), job.part = take(p.parts), job.group = take(sizes.heads / sizes.group);
  job.window = take(sizes.windows), job.row = rest;
  const int slabs = sizes.group * sizes.slabs, skipped = slabs * job.part / p.parts;
  job.first_slab = job.group * slabs + skipped, job.slabs = slabs * (job.part + 1) / p.parts - skipped;
  enter_run(job, p, job.window * kWindow);
  return job;
}

SENNIT_KERNEL(kGradientThreads, 1) ssd_hopper_gradients(SENNIT_PARAMS(SsdGradientParams) p) {
  GradientShared& shared = fixed_shared_memory<GradientShared>();
  if (threadIdx.x == 32) shared.job = first_job(p);
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < kGradientStages; ++stage) {
      mbarrier_init(shared.loaded[stage], 1);
      mbarrier_init(shared.ready[stage], 1);
      mbarrier_init(shared.done[stage], kWorkers / 32);
    }
    mbarrier_init(shared.group_loaded, 1);
    fence_async_proxy();
  }
  sync_block();

  const int warp = warp_index();
  if (warp < 8) {
    grow_registers<136>();
    for_runs(shared, p, [&](int run, int turn) { work_on_diagonal(shared, p, run, turn, warp / 4, warp % 4); });
  } else if (warp < 12) {
    grow_registers<176>();
    for_runs(shared, p, [&](int run, int turn) { work_below_diagonal(shared, p, run, turn, warp - 8); });
  } else {
    shrink_registers<64>();
    for_runs(shared, p, [&](int, int turn) { copy_run(shared, p, turn, warp - 12); });
  }
}

}  // namespace sennit::ssd::hopper
