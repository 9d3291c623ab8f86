// The gradient kernel's copying warps. Each owns one stage. It fills it, and turns the sums that the workers leave
// there into the gradients of the steps.
#pragma once

#include "ssd/hopper/decay.cuh"
#include "ssd/hopper/gradients_shared.cuh"

namespace sennit::ssd::hopper {

// The index of a slab's slice in the checkpoints, and in the windows' sums.
SENNIT_DEVICE int64_t slice_place(const Sizes& sizes, const Job& job, int slab) {
  const int64_t window = int64_t(job.row) * sizes.windows + job.window;
  return (window * (sizes.heads * sizes.slabs) + slab) * sizes.slices + job.slice;
}

SENNIT_DEVICE void load_slab(GradientStage& stage, Mbarrier& loaded, const SsdGradientParams& p, const Job& job,
                             int slab) {
  const int head = slab / p.sizes.slabs, channel = slab % p.sizes.slabs * kWidth;
  mbarrier_arrive_expecting(loaded, (4 + job.enters + job.leaves) * sizeof(Panel));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    tma_load(shared_address(&stage.x[half]), p.x, channel, head, job.begin + kChunk * half, job.row, loaded);
    tma_load(shared_address(&stage.dy[half]), p.dy, channel, head, job.begin + kChunk * half, job.row, loaded);
  }
  const int64_t place = slice_place(p.sizes, job, slab);
  const auto *states = static_cast<const PanelImage*>(p.states), *d_states = static_cast<const PanelImage*>(p.d_states);
  if (job.enters) bulk_load(shared_address(&stage.state), states + place, sizeof(Panel), loaded);
  if (job.leaves) bulk_load(shared_address(&stage.d_state), d_states + place, sizeof(Panel), loaded);
}

SENNIT_DEVICE void clear_outside_run(GradientStage& stage, const Job& job) {
  const int lane = lane_index();
#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    clear_last_rows(stage.x[half], max(job.length - kChunk * half, 0), lane, 32);
    clear_last_rows(stage.dy[half], max(job.length - kChunk * half, 0), lane, 32);
  }
  if (!job.enters) clear_last_rows(stage.state, 0, lane, 32);
  if (!job.leaves) clear_last_rows(stage.d_state, 0, lane, 32);
}

SENNIT_DEVICE Quad own_tokens(const float* values, int lane) { return reinterpret_cast<const Quad*>(values)[lane]; }

// The gradient r of a token's log decay adds up every path that crosses it, and nothing else:
//   r_t = sum_(i >= t) (late_i - d_i column_i) + sum_(j < t) d_j carried_j + g <S, dS>
// A path between two tokens of the run is added at its later end and taken off at its earlier one.
SENNIT_DEVICE void finish_slab(const GradientShared& shared, const TokenSums& sums, const SsdGradientParams& p,
                               int slab) {
  const Job& job = shared.job;
  const int lane = lane_index(), half = lane / 16;
  const float a = load_or_zero(p.steps.a, slab / p.sizes.slabs);
  const auto add = [](Quad& sum, const Quad& more) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sum.at[i] += more.at[i];
  };
  Quad column = {}, late = own_tokens(sums.late, lane);
#pragma unroll
  for (int warp = 0; warp < 4; ++warp) {
    add(column, own_tokens(sums.columns[half][warp], lane % 16));
    if (half == 0) add(column, own_tokens(sums.columns[2][warp], lane));
  }
  if (half == 1) add(late, own_tokens(sums.crossing, lane % 16));

  const Quad step = own_tokens(sums.step, lane), carried = own_tokens(sums.carried, lane);
  float r[4], after = 0.0f;
#pragma unroll
  for (int i = 3; i >= 0; --i) r[i] = after += fmaf(-step.at[i], column.at[i], late.at[i]);
  float before = sum_lanes<1, 8>(sums.through[lane % 8]) * fast_exp2(sums.level[kWindow - 1]);
  before += sum_after_lane(after) + sum_before_lane(dot(step.at, carried.at));

  const Quad own = own_tokens(sums.own, lane), own_score = own_tokens(shared.own_scores, lane);
  float* d_steps = p.d_steps + (int64_t(slab) * p.sizes.slices + job.slice) * p.rows;
  d_steps += int64_t(job.row) * p.sizes.tokens + job.begin + 4 * lane;
  float d_a = 0.0f, d_d = 0.0f;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float crossing = r[i] + before, direct = fmaf(own.at[i], own_score.at[i], column.at[i] + carried.at[i]);
    before = fmaf(step.at[i], carried.at[i], before);
    if (4 * lane + i >= job.length) continue;
    const bool floored = step.at[i] * (a * kLog2E) < kSteepestFall;
    d_steps[i] = floored ? direct : fmaf(a, crossing, direct);
    d_a += floored ? 0.0f : step.at[i] * crossing, d_d += own.at[i];
  }
  d_a = sum_lanes<1, 32>(d_a), d_d = sum_lanes<1, 32>(d_d);
  if (lane < 2) {
    float& sum = p.window_sums[2 * slice_place(p.sizes, job, slab) + lane];
    sum = (job.enters ? 0.0f : sum) + (lane == 0 ? d_a : job.slice == 0 ? d_d : 0.0f);
  }
  sync_warp();
}

SENNIT_DEVICE void copy_run(GradientShared& shared, const SsdGradientParams& p, int first_turn, int index) {
  const Job& job = shared.job;
  GradientStage& stage = shared.stages[index];
  TokenSums& sums = shared.sums[index];
  const int first = (index + kGradientStages - first_turn % kGradientStages) % kGradientStages;
  const int count = shuffle(job.slabs, 0);
  if (index >= kGradientStages || first >= count) return;

#pragma unroll 1
  for (int n = first; n < count + kGradientStages; n += kGradientStages) {
    const int slab = job.first_slab + n, parity = (first_turn + n) / kGradientStages % 2;
    mbarrier_wait(shared.done[index], parity ^ 1);
    if (n < count && elect_lane()) load_slab(stage, shared.loaded[index], p, job, slab);
    if (n > first) finish_slab(shared, sums, p, slab - kGradientStages);
    if (n >= count) break;

    const Decay<4> decay(p.steps, job.row, job.begin, job.length, slab / p.sizes.slabs);
    write_floats(sums.level + 4 * lane_index(), decay.levels);
    write_floats(sums.step + 4 * lane_index(), decay.steps);
    if (shuffle(job.length, 0) < kWindow) {
      mbarrier_wait(shared.loaded[index], parity);
      clear_outside_run(stage, job);
    }
    warp_publish(shared.ready[index]);
  }
}

}  // namespace sennit::ssd::hopper
