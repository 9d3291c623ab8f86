// Multiplies dense floats in place by a number on the device. That is usually 1, and then nothing is read.
#include "head/params.cuh"
#include "tiles/runs.cuh"

namespace sennit::head {

SENNIT_KERNEL(kRescaleThreads, 1) head_rescale(SENNIT_PARAMS(RescaleParams) p) {
  constexpr int N = 8;
  const float factor = *p.factor;
  if (factor == 1.0f) return;
  const int64_t first = int64_t{blockIdx.x} * kRescaleThreads + threadIdx.x,
                step = int64_t{gridDim.x} * kRescaleThreads;
  const int64_t pieces = p.dtype == kFloat64 ? 0 : p.count / N;
  for (int64_t piece = first; piece < pieces; piece += step) {
    Run<N> run;
    float x[N];
    run.fetch(p.values, piece * N, p.dtype);
    run.unpack(x, p.dtype);
#pragma unroll
    for (float& each : x) each *= factor;
    store_run(p.values, piece * N, p.dtype, x);
  }
  for (int64_t i = pieces * N + first; i < p.count; i += step) {
    store_float(p.values, i, p.dtype, load_float(p.values, i, p.dtype) * factor);
  }
}

}  // namespace sennit::head
