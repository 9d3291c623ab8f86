// The gradient kernel's copying warps. Each owns one stage. It fills it, and turns the sums that the workers leave
// there into the gradients of the steps.
#pragma once

#include "ssd/hopper/decay.cuh"
#include "ssd/hopper/gradients_shared.cuh"

namespace sennit::ssd::hopper {

// The index of a slab among those of all windows.
SENNIT_DEVICE int64_t slab_place(const Sizes& sizes, const Job& job, int slab) {
  return (int64_t(job.row) * sizes.windows + job.window) * (sizes.heads * sizes.slabs) + slab;
}

template <int Slices>
SENNIT_DEVICE void load_slab(GradientStage<Slices>& stage, Mbarrier& loaded, const SsdGradientParams& p, const Job& job,
                             int slab) {
  const int head = slab / p.sizes.slabs, channel = slab % p.sizes.slabs * kWidth;
  const auto load_values = [&](Panel& to, const TensorMap& from, int half) {
    tma_load(shared_address(&to), from, channel, head, job.begin + kChunk * half, job.row, loaded);
  };
  const auto load_state = [&](Panel* to, const void* from) {
    const int64_t place = slab_place(p.sizes, job, slab) * p.sizes.slices + job.first_slice;
    bulk_load(shared_address(to), static_cast<const PanelImage*>(from) + place, Slices * sizeof(Panel), loaded);
  };
  mbarrier_arrive_expecting(loaded, (3 + (job.enters + job.leaves) * Slices) * sizeof(Panel));
  load_values(stage.values[kReading], p.dy, job.half), load_values(stage.values[kWriting], p.x, job.half);
  if (job.enters) load_state(stage.states[kReading], p.states);
  if (job.leaves) load_state(stage.states[kWriting], p.d_states);
  load_values(stage.far_values, job.half == 1 ? p.x : p.dy, 1 - job.half);
}

template <int Slices>
SENNIT_DEVICE void clear_outside_run(GradientStage<Slices>& stage, const Job& job) {
  const int lane = lane_index();
  clear_last_rows(stage.far_values, tokens_from(job, 1 - job.half), lane, 32);
#pragma unroll 1
  for (int side = 0; side < 2; ++side) {
    clear_last_rows(stage.values[side], tokens_from(job, job.half), lane, 32);
    if (side == kReading ? job.enters : job.leaves) continue;
#pragma unroll 1
    for (int i = 0; i < Slices; ++i) clear_last_rows(stage.states[side][i], 0, lane, 32);
  }
}

SENNIT_DEVICE void write_decay(TokenSums& sums, const Decay<4>& decay, int half) {
  const int lane = lane_index();
  write_floats(sums.level + 4 * lane, decay.levels);
  write_floats(sums.step + 4 * lane, decay.steps);
  const float middle = shuffle(decay.levels[3], 15);
  if (lane / 16 == half) return;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float fall = decay.levels[i] - middle;
    sums.far_scale[column_slot(lane % 16 * 4 + i)] =
        fast_exp2(half == 1 ? -fall : fall) * (half == 1 ? decay.steps[i] : 1.0f);
  }
}

// The gradient r of a token's log decay adds up every path that crosses it, and nothing else:
//   r_t = sum_(i >= t) late_i + sum_(j < t) d_j early_j + g <S, dS>
// Late paths end at a token, and early ones start there. A path inside the half is added at its later end and taken off
// at its earlier one. A block has the paths of its own tokens, and those to or from a state cross the far half too.
// Each lane has four of the run's tokens.
SENNIT_DEVICE void finish_slab(const TokenSums& sums, const float* own_scores, const SsdGradientParams& p,
                               const Job& job, int slab) {
  const int lane = lane_index(), half = job.half;
  const bool own_half = lane / 16 == half;
  const float a = load_or_zero(p.steps.a, slab / p.sizes.slabs);
  const auto of_half = [&](const float* values) {
    return own_half ? reinterpret_cast<const Quad*>(values)[lane % 16] : Quad{};
  };
  const Quad step = reinterpret_cast<const Quad*>(sums.step)[lane];
  Quad column = of_half(sums.columns[0]);
#pragma unroll
  for (int warp = 1; warp < 4; ++warp) {
    const Quad more = of_half(sums.columns[warp]);
#pragma unroll
    for (int i = 0; i < 4; ++i) column.at[i] += more.at[i];
  }
  Quad late = of_half(sums.recalled[kReading]), early = of_half(sums.recalled[kWriting]);
  const Quad rows = of_half(sums.rows), far_pairs = of_half(sums.far_pairs);
  const float far =
      sum_lanes<1, 32>(half == 1 ? late.at[0] + late.at[1] + late.at[2] + late.at[3] : dot(step.at, early.at));
  float r[4], after = 0.0f;
#pragma unroll
  for (int i = 3; i >= 0; --i) {
    late.at[i] += half == 1 ? far_pairs.at[i] : 0.0f, early.at[i] += half == 1 ? 0.0f : far_pairs.at[i];
    r[i] = after += fmaf(-step.at[i], column.at[i], rows.at[i]) + late.at[i];
  }
  const float near = sum_after_lane(after) + sum_before_lane(dot(step.at, early.at));
  const Quad through = *reinterpret_cast<const Quad*>(sums.through);
  float before = through.at[0] + through.at[1] + through.at[2] + through.at[3];
  before = fmaf(before, fast_exp2(sums.level[kWindow - 1]), own_half ? near : far);

  const Quad own = of_half(sums.own), own_score = of_half(own_scores);
  float* d_steps = p.d_steps + (int64_t(slab) * p.sizes.shares + job.share) * p.rows;
  d_steps += int64_t(job.row) * p.sizes.tokens + job.begin + 4 * lane;
  float d_a = 0.0f, d_d = 0.0f;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float crossing = r[i] + before, direct = fmaf(own.at[i], own_score.at[i], column.at[i] + early.at[i]);
    before = fmaf(step.at[i], early.at[i], before);
    if (4 * lane + i >= job.length) continue;
    const bool floored = forgets_all(step.at[i], a);
    d_steps[i] = floored ? direct : fmaf(a, crossing, direct);
    d_a += floored ? 0.0f : step.at[i] * crossing, d_d += own.at[i];
  }
  d_a = sum_lanes<1, 32>(d_a), d_d = sum_lanes<1, 32>(d_d);
  if (lane < 2) {
    float& sum = p.window_sums[2 * (slab_place(p.sizes, job, slab) * p.sizes.shares + job.share) + lane];
    sum = (job.enters ? 0.0f : sum) + (lane == 0 ? d_a : job.first_slice == 0 ? d_d : 0.0f);
  }
  sync_warp();
}

template <int Slices>
SENNIT_DEVICE void copy_run(GradientShared<Slices>& shared, const SsdGradientParams& p, int first_turn, int index) {
  const Job& job = shared.job;
  GradientStage<Slices>& stage = shared.stages[index];
  TokenSums& sums = shared.sums[index];
  const int first = (index + kGradientStages - first_turn % kGradientStages) % kGradientStages;
  const int count = shuffle(job.slabs, 0);
  if (index >= kGradientStages || first >= count) return;

#pragma unroll 1
  for (int n = first; n < count + kGradientStages; n += kGradientStages) {
    const int slab = job.first_slab + n, parity = (first_turn + n) / kGradientStages % 2;
    mbarrier_wait(shared.done[index], parity ^ 1);
    if (n < count && elect_lane()) load_slab(stage, shared.loaded[index], p, job, slab);
    if (n > first) finish_slab(sums, shared.own_scores, p, job, slab - kGradientStages);
    if (n >= count) break;

    const HeadSteps head(p.steps, job.row, slab / p.sizes.slabs);
    write_decay(sums, Decay<4>(p.steps, head, job.begin, job.length), job.half);
    if (shuffle(job.length, 0) < kWindow) {
      mbarrier_wait(shared.loaded[index], parity);
      clear_outside_run(stage, job);
    }
    warp_publish(shared.ready[index]);
  }
}

}  // namespace sennit::ssd::hopper
