// The steps d of one chunk (x) and 16 heads (y), and the running sums of d A.
//
// dt has its heads side by side and the results their tokens, so the block turns 128 tokens at a time in shared memory,
// and both sides move whole sectors. A warp then sums two heads. The data is small, so the time is that of two loads in
// a row and of the instructions, which are themselves fetched from memory: the code is kept short and straight.
#include "primitives/barrier.cuh"
#include "ssd/chunk_state/bounds.cuh"
#include "ssd/chunk_state/params.cuh"
#include "ssd/running_sums.cuh"
#include "ssd/step.cuh"

namespace sennit::ssd {

constexpr int kWarpHeads = kCumsumHeads / (kCumsumThreads / 32);
using Turned = float[kCumsumHeads][kCumsumTokens + 4];
static_assert(sizeof(Turned) == kCumsumSharedBytes);

constexpr int kTokenStep = kCumsumThreads / kCumsumHeads, kLoads = kCumsumTokens / kTokenStep;

template <int Dtype>
SENNIT_DEVICE void load_tokens(float (&values)[kLoads], const CumsumParams& p, int64_t index, int count) {
#pragma unroll
  for (int i = 0; i < kLoads; ++i, index += kTokenStep * p.token_stride) {
    values[i] = i * kTokenStep < count ? load_float(p.dt, index, Dtype) : 0.0f;
  }
}

// The steps of `count` tokens from `first` on, and then zeros. A thread takes every 16th token of one head.
SENNIT_DEVICE void turn_steps(Turned& turned, const CumsumParams& p, int head, float bias, int first, int count) {
  const int own = threadIdx.x / kCumsumHeads;
  const int64_t index = (first + own) * p.token_stride + head * p.head_stride;
  float values[kLoads];
  if (p.dtype == kBFloat16) {
    load_tokens<kBFloat16>(values, p, index, count - own);
  } else if (p.dtype == kFloat32) {
    load_tokens<kFloat32>(values, p, index, count - own);
  } else if (p.dtype == kFloat16) {
    load_tokens<kFloat16>(values, p, index, count - own);
  } else {
    load_tokens<kFloat64>(values, p, index, count - own);
  }
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const float step = activate_step(values[i] + bias, p.rule).value;
    turned[threadIdx.x % kCumsumHeads][own + i * kTokenStep] = i * kTokenStep < count - own ? step : 0.0f;
  }
}

// Writes a lane's four positions, of which `room` lie in the chunk.
SENNIT_DEVICE void write_runs(const CumsumParams& p, int64_t index, int room, const float (&steps)[4],
                              const float (&sums)[4]) {
  if (room <= 0) return;
  if (p.chunk_size % 4 == 0) {
    write_floats(p.dt_out + index, steps);
    write_floats(p.da_cumsum + index, sums);
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < room) p.dt_out[index + i] = steps[i], p.da_cumsum[index + i] = sums[i];
  }
}

SENNIT_DEVICE void spoil(const CumsumParams& p, int first_head) {
#pragma unroll 1
  for (int head = first_head; head < min(first_head + kCumsumHeads, p.heads); ++head) {
    const int64_t first = (int64_t{head} * gridDim.x + blockIdx.x) * p.chunk_size;
#pragma unroll 1
    for (int i = threadIdx.x; i < p.chunk_size; i += kCumsumThreads)
      p.dt_out[first + i] = p.da_cumsum[first + i] = kNaN;
  }
}

SENNIT_KERNEL(kCumsumThreads, 5) ssd_chunk_cumsum(SENNIT_PARAMS(CumsumParams) p) {
  Turned& turned = shared_memory<Turned>();
  const int lane = threadIdx.x % 32, first_head = blockIdx.y * kCumsumHeads;
  const int loaded_head = min(first_head + lane % kCumsumHeads, p.heads - 1);
  const Bounds chunk(p.offsets, blockIdx.x);
  const float loaded_a = load_or_zero(p.a, loaded_head), bias = load_or_zero(p.dt_bias, loaded_head);
  const bool reports = blockIdx.y == 0 && threadIdx.x == 0;
  if (!chunk.check(p.offsets, p.tokens, p.chunk_size, p.faults, kFaultChunkOffset, reports))
    return spoil(p, first_head);
  const int begin = chunk.begin(), length = chunk.end() - begin;

  float carried[kWarpHeads] = {};
#pragma unroll 1
  for (int done = 0; done < p.chunk_size; done += kCumsumTokens) {
    const int count = min(length - done, kCumsumTokens);
    if (done > 0) sync_block();
    turn_steps(turned, p, loaded_head, bias, begin + done, count);
    sync_block();

    float steps[kWarpHeads][4], sums[kWarpHeads][4];
    const int own = threadIdx.x / 32 * kWarpHeads;
#pragma unroll
    for (int h = 0; h < kWarpHeads; ++h) {
      const float a = shuffle(loaded_a, own + h);
      read_floats(steps[h], &turned[own + h][4 * lane]);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[h][i] = 4 * lane + i < count ? steps[h][i] * a : 0.0f;
      running_sums(sums[h]);
      // Lanes add in different orders, so padding takes the last token's sum instead of its own.
      const float last = carried[h] + shuffle(sums[h][3], max(count - 1, 0) / 4);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[h][i] = 4 * lane < count ? carried[h] + sums[h][i] : last;
      carried[h] = last;
    }
    const int position = done + 4 * lane;
#pragma unroll
    for (int h = 0; h < kWarpHeads; ++h) {
      const int head = first_head + own + h;
      const int64_t index = (int64_t{head} * gridDim.x + blockIdx.x) * p.chunk_size + position;
      write_runs(p, index, head < p.heads ? p.chunk_size - position : 0, steps[h], sums[h]);
    }
  }
}

}  // namespace sennit::ssd
