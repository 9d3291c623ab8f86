// What comes before and after the experts: a router's logits, and the sum of a token's results.
#pragma once

#include "decoder/common.cuh"
#include "decoder/experts/params.cuh"

namespace sennit::decoder::experts {

// A block owns one expert's row, for one token.
template <class Order>
SENNIT_DEVICE void score(const ScoreParams& p, int dtype) {
  constexpr int kBatch = 4, kStep = kChosenThreads * kRun;
  Order::release();
  const bool is_gate = static_cast<int>(blockIdx.x) == p.experts;
  const DenseArray weight = p.weights[is_gate], out = p.outs[is_gate];
  const int row = is_gate ? 0 : blockIdx.x;
  float sum = 0.0f;
  for (int base = 0; base < p.columns; base += kBatch * kStep) {
    const int first = base + threadIdx.x * kRun;
    Run<kRun> weights[kBatch], inputs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kStep < p.columns)
        weights[i].fetch(weight.data, int64_t{row} * p.columns + first + i * kStep, weight.dtype);
    }
    Order::wait();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kStep < p.columns)
        inputs[i].fetch(p.x, int64_t{blockIdx.y} * p.columns + first + i * kStep, dtype);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      float factors[kRun], x[kRun];
      weights[i].unpack(factors, weight.dtype);
      inputs[i].unpack(x, dtype);
      sum += dot(factors, x);
    }
  }
  sum = sum_block<kChosenThreads>(sum, &shared_memory<float>());
  if (threadIdx.x == 0) store_float(out.data, blockIdx.y * (is_gate ? 1 : p.experts) + row, out.dtype, sum);
}

// A thread owns a few columns of a token, and adds its parts in their order, with many loads in flight.
template <class Order, int Batch>
SENNIT_DEVICE void mix(const MixParams& p, int dtype) {
  Order::release();
  const int64_t token = blockIdx.x;
  const int first = blockIdx.y * kMixColumns * kMixThreads + threadIdx.x;
  const auto fetch = [&](Element(&elements)[kMixColumns], const void* matrix, int64_t row) {
#pragma unroll
    for (int j = 0; j < kMixColumns; ++j)
      elements[j].fetch(matrix, row * p.width + min(first + j * kMixThreads, p.width - 1), dtype);
  };
  Element residual[kMixColumns], shared[kMixColumns], gate;
  Order::wait();
  if (p.residual) fetch(residual, p.residual, token);
  if (p.shared) fetch(shared, p.shared, token);
  if (p.shared_gate) gate.fetch(p.shared_gate, token, dtype);
  float sums[kMixColumns] = {};
  for (int done = 0; done < p.count; done += Batch) {
    Element parts[Batch][kMixColumns], weights[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      if (done + i >= p.count) break;
      fetch(parts[i], p.parts, token * p.count + done + i);
      if (p.weights.data) weights[i].fetch(p.weights.data, token * p.count + done + i, p.weights.dtype);
    }
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      const float weight = p.weights.data ? weights[i].value(p.weights.dtype) : 1.0f;
#pragma unroll
      for (int j = 0; j < kMixColumns; ++j) sums[j] = fmaf(weight, parts[i][j].value(dtype), sums[j]);
    }
  }
  const float factor = p.shared_gate ? sigmoid(gate.value(dtype)).value : 1.0f;
#pragma unroll
  for (int j = 0; j < kMixColumns; ++j) {
    const int column = first + j * kMixThreads;
    const float sum = residual[j].value(dtype) + fmaf(factor, shared[j].value(dtype), sums[j]);
    if (column < p.width) store_float(p.out, token * p.width + column, dtype, sum);
  }
}

}  // namespace sennit::decoder::experts
