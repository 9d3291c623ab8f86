// Combines two tensors element by element. Each thread owns a run.
#pragma once

#include "decoder/common.cuh"

namespace sennit::decoder {

SENNIT_DEVICE float combined(const CombineParams& p, float& a, float b) {
  if (p.operation == kAdd) return a + b;
  if (p.operation == kSigmoidGate) return sigmoid(a).value * b;
  a = rounded(silu(a).value, p.dtype);
  return a * b;
}

template <class Order>
SENNIT_DEVICE void combine(const CombineParams& p) {
  Order::release();
  Order::wait();
  const int64_t first = (int64_t{blockIdx.x} * kRowThreads + threadIdx.x) * kRun;
  if (p.aligned && first + kRun <= p.count) {
    Run<kRun> runs[2];
    runs[0].fetch(p.a, first, p.dtype);
    runs[1].fetch(p.b, first, p.dtype);
    float a[kRun], b[kRun];
    runs[0].unpack(a, p.dtype);
    runs[1].unpack(b, p.dtype);
#pragma unroll
    for (int i = 0; i < kRun; ++i) b[i] = combined(p, a[i], b[i]);
    if (p.operation == kSiluGate) store_run(p.a, first, p.dtype, a);
    return store_run(p.out, first, p.dtype, b);
  }
#pragma unroll 1
  for (int64_t i = first; i < min(first + kRun, p.count); ++i) {
    float a = load_float(p.a, i, p.dtype);
    store_float(p.out, i, p.dtype, combined(p, a, load_float(p.b, i, p.dtype)));
    if (p.operation == kSiluGate) store_float(p.a, i, p.dtype, a);
  }
}

}  // namespace sennit::decoder
