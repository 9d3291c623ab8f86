// Adds up the shares that the gradient kernel left, each in a fixed order.
#include "primitives/barrier.cuh"
#include "ssd/hopper/params.cuh"
#include "ssd/step.cuh"
#include "tiles/runs.cuh"

namespace sennit::ssd::hopper {

constexpr int kHelperWarps = kHelperThreads / 32;

struct FinishShared {
  float d_steps[kFinishHeads][kWindow + 1];
  float bias_sums[kHelperWarps][kFinishHeads];
};
static_assert(sizeof(FinishShared) <= kHelperSharedBytes);

// ddt for one window of 32 heads. The shares lie along tokens and ddt along heads, so they pass through shared memory.
SENNIT_KERNEL(kHelperThreads, 1) ssd_hopper_finish_steps(SENNIT_PARAMS(SsdFinishParams) p) {
  constexpr int kEach = kFinishHeads * kWindow / kHelperThreads;
  FinishShared& shared = shared_memory<FinishShared>();
  const Sizes& sizes = p.sizes;
  const int row = blockIdx.x / sizes.windows, begin = blockIdx.x % sizes.windows * kWindow;
  const int length = min(sizes.tokens - begin, kWindow), first_head = blockIdx.y * kFinishHeads;
  const int64_t first_token = int64_t(row) * sizes.tokens + begin;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, head = first_head + lane;

  const TokenRows& dt = p.steps.dt;
  Element raw[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int token = warp + kHelperWarps * i;
    if (token < length && head < sizes.heads) raw[i].fetch(dt.data, row_index(dt, row, begin + token, head), dt.dtype);
  }
  float sums[kEach] = {};
  const int shares = sizes.slabs * sizes.shares, column = threadIdx.x % kWindow;
  for (int share = 0; share < shares; ++share) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int64_t from = first_head + threadIdx.x / kWindow * kEach + i;
      if (column < length && from < sizes.heads)
        sums[i] += p.d_steps[(from * shares + share) * p.rows + first_token + column];
    }
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) shared.d_steps[threadIdx.x / kWindow * kEach + i][column] = sums[i];
  sync_block();

  const float bias = load_or_zero(p.steps.dt_bias, min(head, sizes.heads - 1));
  float bias_sum = 0.0f;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int token = warp + kHelperWarps * i;
    if (token >= length || head >= sizes.heads) continue;
    const float d_dt = shared.d_steps[lane][token] * activate_step(raw[i].value(dt.dtype) + bias, p.steps.rule).slope;
    store_float(p.d_dt.data, (first_token + token) * sizes.heads + head, p.d_dt.dtype, d_dt);
    bias_sum += d_dt;
  }
  shared.bias_sums[warp][lane] = bias_sum;
  sync_block();
  if (warp > 0 || head >= sizes.heads) return;
  for (int other = 1; other < kHelperWarps; ++other) bias_sum += shared.bias_sums[other][lane];
  p.bias_sums[int64_t(blockIdx.x) * sizes.heads + head] = bias_sum;
}

// The sums of x * dy over one window. Each thread owns two channels.
SENNIT_KERNEL(kHelperThreads, 1) ssd_hopper_sum_skips(SENNIT_PARAMS(SsdSkipParams) p) {
  const Sizes& sizes = p.sizes;
  const int row = blockIdx.x / sizes.windows, begin = blockIdx.x % sizes.windows * kWindow;
  const int at = 2 * (blockIdx.y * kHelperThreads + threadIdx.x), channels = sizes.heads * sizes.head_size;
  if (at >= channels) return;
  const auto load_pair = [&](const TokenRows& from, int token) {
    const int64_t index = row_index(from, row, token, at / sizes.head_size) + at % sizes.head_size;
    return static_cast<const uint32_t*>(from.data)[index / 2];
  };
  float sums[2] = {};
#pragma unroll 8
  for (int token = begin; token < min(begin + kWindow, sizes.tokens); ++token) {
    const uint32_t x = load_pair(p.x, token), dy = load_pair(p.dy, token);
    sums[0] = fmaf(low_bf16(x), low_bf16(dy), sums[0]), sums[1] = fmaf(high_bf16(x), high_bf16(dy), sums[1]);
  }
  write_floats(p.channel_sums + int64_t(blockIdx.x) * channels + at, sums);
}

// dA, dD and ddt_bias, with one block for each head.
SENNIT_KERNEL(kHelperThreads, 1) ssd_hopper_sum_heads(SENNIT_PARAMS(SsdHeadSumParams) p) {
  auto& warp_sums = shared_memory<float[kHelperWarps][3]>();
  const Sizes& sizes = p.sizes;
  const int head = blockIdx.x, thread = threadIdx.x, shares = sizes.slabs * sizes.shares;
  float sums[3] = {};
  for (int64_t window = thread; window < p.windows; window += kHelperThreads) {
    const int64_t place = window * sizes.heads + head;
    sums[2] += p.bias_sums[place];
    for (int share = 0; share < shares; ++share) {
      float pair[2];
      read_floats(pair, p.window_sums + 2 * (place * shares + share));
      sums[0] += pair[0], sums[1] += pair[1];
    }
  }
#pragma unroll
  for (int i = 0; i < 3; ++i) warp_sums[thread / 32][i] = sum_lanes<1, 32>(sums[i]);
  sync_block();
  if (thread < 3) {
    float sum = 0.0f;
    for (int warp = 0; warp < kHelperWarps; ++warp) sum += warp_sums[warp][thread];
    const DenseArray to = thread == 0 ? p.da : thread == 2 ? p.d_dt_bias : p.channel_sums ? DenseArray{} : p.dd;
    if (to.data) store_float(to.data, head, to.dtype, sum);
  }
  if (p.channel_sums && thread < sizes.head_size) {
    const int channel = head * sizes.head_size + thread, channels = sizes.heads * sizes.head_size;
    float sum = 0.0f;
    for (int64_t window = 0; window < p.windows; ++window) sum += p.channel_sums[window * channels + channel];
    store_float(p.dd.data, channel, p.dd.dtype, sum);
  }
}

// dB and dC, if several blocks shared a group's heads. Each thread owns four elements.
SENNIT_KERNEL(kHelperThreads, 1) ssd_hopper_sum_parts(SENNIT_PARAMS(SsdPartSumParams) p) {
  const int64_t at = 4 * (int64_t(blockIdx.x) * kHelperThreads + threadIdx.x);
  if (at >= p.size) return;
  float sums[4] = {};
  for (int part = 0; part < p.count; ++part) {
    float more[4];
    read_floats(more, p.parts[blockIdx.y] + part * p.size + at);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += more[i];
  }
  store_run(p.sums[blockIdx.y], at, kBFloat16, sums);
}

}  // namespace sennit::ssd::hopper
