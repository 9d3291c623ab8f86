// The copy at the memory's rate, between tensors of bf16, fp16 or fp32 whose rows are whole, aligned runs of 8. The
// sizes and strides of the parameters count runs, and `rows` counts all of them, which are fewer than 2^31.
#include "tiles/runs.cuh"

#include "tensor/params.cuh"

namespace sennit::tensor {

SENNIT_KERNEL(kCopyThreads, 4) tensor_copy_runs(SENNIT_PARAMS(CopyParams) p) {
  const uint32_t first = blockIdx.x * kCopyRuns * kCopyThreads + threadIdx.x;
  Run<kCopyRunLength> runs[kCopyRuns];
  int64_t targets[kCopyRuns] = {};
#pragma unroll
  for (int i = 0; i < kCopyRuns; ++i) {
    uint32_t rest = first + i * kCopyThreads;
    if (rest >= p.rows) break;
    int64_t source = 0;
#pragma unroll
    for (int d = kCopyRank - 1; d >= 0; --d) {
      const uint32_t size = p.sizes[d];
      if (size == 1) continue;
      const uint32_t outer = rest / size, index = rest - outer * size;
      source += index * p.source_strides[d], targets[i] += index * p.target_strides[d], rest = outer;
    }
    runs[i].fetch(p.source, kCopyRunLength * source, p.source_dtype);
  }
#pragma unroll
  for (int i = 0; i < kCopyRuns; ++i) {
    if (first + i * kCopyThreads >= p.rows) break;
    float x[kCopyRunLength];
    runs[i].unpack(x, p.source_dtype);
    store_run(p.target, kCopyRunLength * targets[i], p.target_dtype, x);
  }
}

}  // namespace sennit::tensor
