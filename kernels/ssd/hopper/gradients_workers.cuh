// What the gradient kernel's three working warpgroups have in common. In each, a warp owns 16 of the block's tokens.
#pragma once

#include "ssd/hopper/gradients_shared.cuh"
#include "tiles/runs.cuh"

namespace sennit::ssd::hopper {

// The token of one of this lane's two rows, in the block's half.
SENNIT_DEVICE int own_token(int warp, int row) { return 16 * warp + row_of(2 * row); }

// Writes the sums of the four lanes' shares of each row.
SENNIT_DEVICE void write_row_sums(float* to, int warp, float first, float second) {
  const bool odd = lane_index() % 2;
  float sum = (odd ? second : first) + shuffle_xor(odd ? first : second, 1);
  sum += shuffle_xor(sum, 2);
  if (lane_index() % 4 < 2) to[own_token(warp, odd)] = sum;
}

template <int Steps = 4, Major B>
SENNIT_DEVICE void start_product(Block (&sum)[4], const Panel& a, Operand<B> b) {
  begin_products();
  product<kAssign, Steps>(sum, over_columns(a), b);
  wgmma_commit();
}

template <int Blocks>
SENNIT_DEVICE void clear(Block (&x)[Blocks]) {
#pragma unroll
  for (int c = 0; c < Blocks; ++c) fill(x[c], 0.0f);
}

template <int Slices>
SENNIT_DEVICE void load_keys(GradientShared<Slices>& shared, const SsdGradientParams& p) {
  const Job& job = shared.job;
  mbarrier_arrive_expecting(shared.keys_loaded, 3 * Slices * sizeof(Panel));
#pragma unroll
  for (int i = 0; i < Slices; ++i) {
    const auto load = [&](Panel& to, const TensorMap& from, int half) {
      const int column = kWidth * (job.first_slice + i), token = job.begin + kChunk * half;
      tma_load(shared_address(&to), from, column, job.group, token, job.row, shared.keys_loaded);
    };
    load(shared.keys[kReading][i], p.c, job.half), load(shared.keys[kWriting][i], p.b, job.half);
    load(shared.far_keys[i], job.half == 1 ? p.b : p.c, 1 - job.half);
  }
}

// All workers call it.
template <int Slices>
SENNIT_DEVICE void wait_for_keys(GradientShared<Slices>& shared, int run) {
  const Job& job = shared.job;
  mbarrier_wait(shared.keys_loaded, run % 2);
  if (shuffle(job.length, 0) == kWindow) return;
#pragma unroll 1
  for (int i = 0; i < Slices; ++i) {
    clear_last_rows(shared.keys[kReading][i], tokens_from(job, job.half), thread_index(), kWorkers);
    clear_last_rows(shared.keys[kWriting][i], tokens_from(job, job.half), thread_index(), kWorkers);
    clear_last_rows(shared.far_keys[i], tokens_from(job, 1 - job.half), thread_index(), kWorkers);
  }
  fence_async_proxy();
  sync_named(kWorkerBarrier, kWorkers);
}

// Calls work(stage, sums) for each slab. When it returns, no worker needs a stage any more.
template <class Shared, class Work>
SENNIT_DEVICE void for_slabs(Shared& shared, int first_turn, Work work) {
  const int end = first_turn + shuffle(shared.job.slabs, 0);
#pragma unroll 1
  for (uint32_t turn = first_turn; turn < end; ++turn) {
    const int index = turn % kGradientStages, parity = turn / kGradientStages % 2;
    mbarrier_wait(shared.ready[index], parity);
    mbarrier_wait(shared.loaded[index], parity);
    work(shared.stages[index], shared.sums[index]);
    warp_arrive(shared.done[index]);
  }
  sync_named(kWorkerBarrier, kWorkers);
}

// Where the half's dG lies after the last slab, with the side's tokens as rows.
template <class Shared>
SENNIT_DEVICE Panel& score_gradients(Shared& shared, int side) {
  return shared.stages[0].values[side];
}

}  // namespace sennit::ssd::hopper
