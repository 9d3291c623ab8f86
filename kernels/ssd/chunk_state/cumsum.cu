// The steps d of one chunk (x) and 16 heads (y), and the running sums of d A.
//
// dt has its heads side by side and the results their tokens, so the block turns 128 tokens at a time in shared memory,
// and both sides move whole sectors. A warp then sums two heads. It sums in fp64, so that padding repeats the last
// token's value whatever the order of the additions.
#include "primitives/barrier.cuh"
#include "ssd/chunk_state/params.cuh"
#include "ssd/running_sums.cuh"
#include "ssd/step.cuh"
#include "tiles/runs.cuh"

namespace sennit::ssd {

constexpr int kWarpHeads = kCumsumHeads / (kCumsumThreads / 32);
using Turned = float[kCumsumHeads][kCumsumTokens + 4];
static_assert(sizeof(Turned) == kCumsumSharedBytes);

// Reads `count` tokens from `first` on. The rest are left as they were.
template <int Dtype>
SENNIT_DEVICE void turn(Turned& turned, const CumsumParams& p, int first, int count) {
  constexpr int kStep = kCumsumThreads / kCumsumHeads, kLoads = kCumsumTokens / kStep;
  const int own = threadIdx.x % kCumsumHeads, head = min(int(blockIdx.y) * kCumsumHeads + own, p.heads - 1);
  float values[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const int token = first + min(int(threadIdx.x) / kCumsumHeads + i * kStep, count - 1);
    values[i] = load_float(p.dt, token * p.token_stride + head * p.head_stride, Dtype);
  }
#pragma unroll
  for (int i = 0; i < kLoads; ++i) turned[own][threadIdx.x / kCumsumHeads + i * kStep] = values[i];
}

SENNIT_DEVICE void write_run(float* row, int position, int chunk_size, const float (&run)[4]) {
  if (position >= chunk_size) return;
  if (chunk_size % 4 == 0) return write_floats(row + position, run);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (position + i < chunk_size) row[position + i] = run[i];
  }
}

SENNIT_KERNEL(kCumsumThreads, 4) ssd_chunk_cumsum(SENNIT_PARAMS(CumsumParams) p) {
  Turned& turned = shared_memory<Turned>();
  const int first_own = threadIdx.x / 32 * kWarpHeads, first_head = blockIdx.y * kCumsumHeads + first_own;
  Integer offsets[2];
  Element a[kWarpHeads], bias[kWarpHeads];
#pragma unroll
  for (int i = 0; i < 2; ++i) offsets[i].fetch(p.offsets, blockIdx.x + i);
#pragma unroll
  for (int h = 0; h < kWarpHeads; ++h) {
    const int head = min(first_head + h, p.heads - 1);
    a[h].fetch(p.a.data, head, p.a.dtype);
    if (p.dt_bias.data) bias[h].fetch(p.dt_bias.data, head, p.dt_bias.dtype);
  }
  const int begin = clamp_offset(offsets[0].value(p.offsets), p.tokens);
  const int length = min(clamp_offset(offsets[1].value(p.offsets), p.tokens) - begin, p.chunk_size);

  double carried[kWarpHeads] = {};
#pragma unroll 1
  for (int done = 0; done < p.chunk_size; done += kCumsumTokens) {
    if (done > 0) sync_block();
    if (done < length) {
      if (p.dtype == kBFloat16) turn<kBFloat16>(turned, p, begin + done, length - done);
      if (p.dtype == kFloat32) turn<kFloat32>(turned, p, begin + done, length - done);
      if (p.dtype == kFloat16) turn<kFloat16>(turned, p, begin + done, length - done);
      if (p.dtype == kFloat64) turn<kFloat64>(turned, p, begin + done, length - done);
    }
    sync_block();

    const int position = done + threadIdx.x % 32 * 4;
#pragma unroll
    for (int h = 0; h < kWarpHeads; ++h) {
      const float rate = a[h].value(p.a.dtype), shift = bias[h].value(p.dt_bias.dtype);
      float steps[4], rounded[4];
      double sums[4];
      read_floats(steps, &turned[first_own + h][position - done]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float step = activate_step(steps[i] + shift, p.rule).value;
        steps[i] = position + i < length ? step : 0.0f;
        sums[i] = position + i < length ? step * rate : 0.0f;
      }
      const double total = running_sums(sums);
#pragma unroll
      for (int i = 0; i < 4; ++i) rounded[i] = static_cast<float>(carried[h] + sums[i]);
      carried[h] += total;
      if (first_head + h >= p.heads) continue;
      const int64_t row = (int64_t{first_head + h} * gridDim.x + blockIdx.x) * p.chunk_size;
      write_run(p.dt_out + row, position, p.chunk_size, steps);
      write_run(p.da_cumsum + row, position, p.chunk_size, rounded);
    }
  }
}

}  // namespace sennit::ssd
