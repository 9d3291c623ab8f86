// Adds up dk and dv where several blocks shared a group, in the order of the parts. A thread owns four columns.
#include "attention/hopper/result.cuh"
#include "primitives/grid.cuh"
#include "tiles/runs.cuh"

namespace sennit::attention::hopper {

SENNIT_KERNEL(kHelperThreads, 4) attention_hopper_add_parts(SENNIT_PARAMS(PartParams) p) {
  const ResultRows& result = p.results[blockIdx.y];
  const uint32_t index = blockIdx.x * kHelperThreads + threadIdx.x, quads = result.size / 4, row = index / quads;
  wait_for_previous_grid();
  release_next_grid();
  if (row >= p.rows || (p.tile_count && *p.tile_count == 0)) return;
  const Quad* parts =
      reinterpret_cast<const Quad*>(p.sums[blockIdx.y]) + int64_t(row) * p.parts * quads + index % quads;
  float sum[4] = {};
#pragma unroll 4
  for (int part = 0; part < p.parts; ++part) {
    const Quad quad = parts[part * quads];
#pragma unroll
    for (int i = 0; i < 4; ++i) sum[i] += quad.at[i];
  }
  store_run(row_start(result, row / p.heads, row % p.heads), index % quads * 4, p.dtype, sum);
}

}  // namespace sennit::attention::hopper
