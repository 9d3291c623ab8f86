// Gives each query row the two numbers that both backward passes need of it. Eight lanes share a row.
#include "attention/portable/params.cuh"
#include "attention/weights.cuh"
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

}  // namespace sennit::attention::portable
