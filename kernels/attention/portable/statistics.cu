// Gives each query row the two numbers that both backward passes need of it. Eight lanes share a row.
#include "attention/portable/params.cuh"
#include "attention/weights.cuh"
#include "primitives/barrier.cuh"
#include "tiles/elements.cuh"
#include "tiles/runs.cuh"

namespace sennit::attention::portable {

SENNIT_KERNEL(kStatisticsThreads, 1) attend_statistics(SENNIT_PARAMS(AttendStatisticsParams) p) {
  const int64_t row = (int64_t{blockIdx.x} * kStatisticsThreads + threadIdx.x) / kStatisticsLanes;
  const uint32_t of_head = row / p.heads, head = row % p.heads, batch = of_head / p.queries,
                 token = of_head % p.queries;
  const int lane = threadIdx.x % kStatisticsLanes, width = row < p.rows ? p.value_size : 0;
  float delta = 0.0f;
  for (int column = 8 * lane; column < width; column += 8 * kStatisticsLanes) {
    Run<8> o, d_o;
    o.fetch(p.o.data, row_index(p.o, batch, token, head) + column, p.o.dtype);
    d_o.fetch(p.d_o.data, row_index(p.d_o, batch, token, head) + column, p.o.dtype);
    float x[8], y[8];
    o.unpack(x, p.o.dtype);
    d_o.unpack(y, p.o.dtype);
    delta += dot(x, y);
  }
  delta = sum_lanes<1, kStatisticsLanes>(delta);
  if (lane != 0 || row >= p.rows) return;
  const int64_t index = (int64_t{batch} * p.heads + head) * p.queries + token;
  p.statistics[index] = {shift_of_lse(p.lse[index]), delta};
}

// A block adds up the gradient of one head's sink.
SENNIT_KERNEL(kSinkThreads, 1) attend_sink_gradient(SENNIT_PARAMS(SinkGradientParams) p) {
  auto& of_warps = shared_memory<float[kSinkThreads / 32]>();
  const float sink = load_float(p.sinks.data, blockIdx.x, p.sinks.dtype);
  const uint32_t used = p.end ? clamp_offset(*p.end, p.queries) : p.queries;
  float sum = 0.0f;
#pragma unroll 4
  for (uint32_t i = threadIdx.x; i < p.batch * used; i += kSinkThreads) {
    const RowStatistics row = p.statistics[(int64_t{i / used} * gridDim.x + blockIdx.x) * p.queries + i % used];
    sum -= weight_of<0, true>(sink, kLog2E, row.lse) * row.delta;
  }
  sum = sum_lanes<1, 32>(sum);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sum;
  sync_block();
  sum = sum_lanes<1, 32>(of_warps[threadIdx.x % 32]);
  if (threadIdx.x == 0) store_float(p.gradient.data, blockIdx.x, p.gradient.dtype, sum);
}

}  // namespace sennit::attention::portable
