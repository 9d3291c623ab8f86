// Adds up one head's (x) shares, always in the same order, into the gradients of dt, A, dt_bias and D.
#include "ssd/portable/steps.cuh"

namespace sennit::ssd::portable {

constexpr int kFinishWarps = kFinishThreads / 32;

SENNIT_DEVICE void write_block_sum(const DenseArray& target, float share) {
  auto& shares = shared_memory<float[kFinishWarps]>();
  if (!target.data) return;
  share = sum_lanes<1, 32>(share);
  if (threadIdx.x % 32 == 0) shares[threadIdx.x / 32] = share;
  sync_block();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kFinishWarps; ++warp) share += shares[warp];
    store_float(target.data, blockIdx.x, target.dtype, share);
  }
  sync_block();
}

SENNIT_DEVICE void finish_steps(const ScanGradientParams& p) {
  constexpr int kAtOnce = 4, kMostShares = 1 + 256 / kSide;
  const ScanInputs& in = p.inputs;
  const uint32_t head = blockIdx.x, rows = in.batch * in.tokens;
  const float a = load_or_zero(in.a, head), bias = load_or_zero(in.dt_bias, head);
  float da = 0.0f, d_bias = 0.0f;
#pragma unroll 1
  for (uint32_t first = threadIdx.x; first < rows; first += kAtOnce * kFinishThreads) {
    Element dt[kAtOnce];
    float direct[kAtOnce], shares[kAtOnce][kMostShares] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const uint32_t row = min(first + i * kFinishThreads, rows - 1);
      dt[i].fetch(in.dt.data, row_index(in.dt, row / in.tokens, row % in.tokens, head), in.dt.dtype);
      direct[i] = p.direct[int64_t{head} * rows + row];
#pragma unroll
      for (int share = 0; share < kMostShares; ++share) {
        const int64_t list = share * in.heads + head;
        if (share <= squares_across(in.state_size)) shares[i][share] = p.crossing[list * rows + row];
      }
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const uint32_t row = first + i * kFinishThreads;
      if (row >= rows) break;
      const Activation step = activate_step(dt[i].value(in.dt.dtype) + bias, in.rule);
      float r = 0.0f;
#pragma unroll
      for (float share : shares[i]) r += share;
      const bool forgets = forgets_all(step.value, a);
      const float d_dt = step.slope == 0.0f ? 0.0f : step.slope * (forgets ? direct[i] : fmaf(a, r, direct[i]));
      store_float(p.d_dt, int64_t{row} * in.heads + head, in.dt.dtype, d_dt);
      da += forgets ? 0.0f : step.value * r;
      d_bias += d_dt;
    }
  }
  write_block_sum(p.da, da);
  write_block_sum(p.d_dt_bias, d_bias);
}

SENNIT_DEVICE void finish_skips(const ScanGradientParams& p) {
  const ScanInputs& in = p.inputs;
  const int64_t count = int64_t{in.batch * in.windows} * in.head_size;
  const float* shares = p.d_skips + blockIdx.x * count;
  const auto sum_from = [&](int64_t first, int step) {
    float sum = 0.0f;
#pragma unroll 8
    for (int64_t i = first; i < count; i += step) sum += shares[i];
    return sum;
  };
  if (!in.d_per_channel) return write_block_sum(p.dd, sum_from(threadIdx.x, kFinishThreads));
  const int lane = threadIdx.x % 32;
  for (int channel = threadIdx.x / 32; channel < in.head_size; channel += kFinishWarps) {
    const float sum = sum_lanes<1, 32>(sum_from(lane * in.head_size + channel, 32 * in.head_size));
    if (lane == 0) store_float(p.dd.data, blockIdx.x * in.head_size + channel, p.dd.dtype, sum);
  }
}

SENNIT_KERNEL(kFinishThreads, 1) ssd_portable_finish(SENNIT_PARAMS(ScanGradientParams) p) {
  if (blockIdx.y == 0) return finish_steps(p);
  finish_skips(p);
}

}  // namespace sennit::ssd::portable
