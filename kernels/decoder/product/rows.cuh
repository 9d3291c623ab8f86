// The small kernels around a product.
#pragma once

#include "decoder/product/tile.cuh"

namespace sennit::decoder {

// The adapters' A x. Block (unit, part, tile) multiplies eight ranks, kShrinkColumns and 16 tokens. It holds its
// weights in registers, in the activations' dtype, before the wait.
template <class Order>
SENNIT_DEVICE void shrink(const ShrinkParams& p, int dtype) {
  constexpr int kWarps = kShrinkThreads / 32, kPieces = kShrinkColumns / kWarps / 32;
  Order::release();
  const ProductInput& in = p.input;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int adapter = 0, first_rank = blockIdx.x * kUnitRows;
  while (first_rank >= p.adapters[adapter].rank) {
    first_rank -= (p.adapters[adapter++].rank + kUnitRows - 1) / kUnitRows * kUnitRows;
  }
  const DenseArray& weight = p.adapters[adapter].weight;
  const int rank = first_rank + lane / 4, first = blockIdx.y * kShrinkColumns + warp * kPieces * 32 + lane % 4 * kRun;
  const bool normed = in.norm.weight.data;
  Run<kRun> raw[kPieces], raw_factors[kPieces];
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    if (first + 32 * i >= in.columns) continue;
    if (rank < p.adapters[adapter].rank)
      raw[i].fetch(weight.data, int64_t{rank} * in.columns + first + 32 * i, weight.dtype);
    if (normed) raw_factors[i].fetch(in.norm.weight.data, first + 32 * i, in.norm.weight.dtype);
  }
  // A norm's factors go into the weights, so that nothing is left to do to x.
  Piece weights[kPieces];
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    float values[kRun], factors[kRun];
    raw[i].unpack(values, weight.dtype);
    raw_factors[i].unpack(factors, in.norm.weight.dtype);
#pragma unroll
    for (int j = 0; j < kRun; ++j) values[j] *= normed ? factors[j] + in.norm.offset : 1.0f;
#pragma unroll
    for (int j = 0; j < 4; ++j) weights[i].at[j] = pack_pair(values[2 * j], values[2 * j + 1], dtype);
  }

  Order::wait();
  Piece x[kPieces][2] = {};
#pragma unroll
  for (int i = 0; i < 2 * kPieces; ++i) {
    const int token = blockIdx.z * kFewTokens + lane / 4 + i % 2 * 8, column = first + i / 2 * 32;
    const uint16_t* source = static_cast<const uint16_t*>(in.x) + token * in.pitch + column;
    if (token < in.tokens && column < in.columns) x[i / 2][i % 2] = *reinterpret_cast<const Piece*>(source);
  }
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < kPieces; ++i) multiply_pieces(sums, x[i], weights[i], dtype);
  auto& shares = shared_memory<float[kWarps][kFewTokens * kUnitRows]>();
  write_floats(shares[warp] + 2 * lane, {sums[0], sums[1]});
  write_floats(shares[warp] + 2 * lane + 64, {sums[2], sums[3]});
  sync_block();
  const int token = blockIdx.z * kFewTokens + threadIdx.x / kUnitRows;
  if (threadIdx.x >= kFewTokens * kUnitRows || token >= in.tokens) return;
  float sum = 0.0f;
#pragma unroll
  for (int w = 0; w < kWarps; ++w) sum += shares[w][threadIdx.x];
  p.shrunk[(int64_t{blockIdx.y} * in.tokens + token) * p.ranks + blockIdx.x * kUnitRows + threadIdx.x % kUnitRows] =
      sum;
}

// Adds a split product to the stream, and norms that. A block owns a token, and a thread `Quads` fours of it.
template <class Order, int Quads>
SENNIT_DEVICE void settle_quads(const SettleParams& p, int dtype) {
  Order::release();
  float* shares = &shared_memory<float>();
  const int64_t token = blockIdx.x;
  const int first = 4 * threadIdx.x, stride = 4 * blockDim.x, split_pitch = gridDim.x * p.columns;
  const bool normed = p.norm.weight.data;
  uint16_t* const stream = pinned(static_cast<uint16_t*>(p.x) + token * p.pitch + first);
  uint16_t* const out = pinned(static_cast<uint16_t*>(p.out) + token * p.columns + first);
  const float* const parts = pinned(p.parts + token * p.columns + first);
  float factors[Quads][4], x[Quads][4] = {}, squares = 0.0f;
#pragma unroll
  for (int quad = 0; quad < Quads; ++quad) {
    Run<4> run;
    if (normed && first + quad * stride < p.columns)
      run.fetch(p.norm.weight.data, first + quad * stride, p.norm.weight.dtype);
    run.unpack(factors[quad], p.norm.weight.dtype);
#pragma unroll
    for (float& factor : factors[quad]) factor += p.norm.offset;
  }
  if (threadIdx.x < 32) shares[threadIdx.x] = 0.0f;
  sync_block();

  Order::wait();
#pragma unroll
  for (int quad = 0; quad < Quads; ++quad) {
    if (first + quad * stride >= p.columns) break;
    Run<4> run;
    run.fetch(stream, quad * stride, dtype);
    float terms[kMostSplits][4] = {};
#pragma unroll
    for (int split = 0; split < kMostSplits; ++split) {
      if (split < p.splits) read_floats(terms[split], parts + (split * split_pitch + quad * stride));
    }
#pragma unroll
    for (int i = 4; i < 4 * kMostSplits; ++i) terms[0][i % 4] += terms[i / 4][i % 4];
    run.unpack(x[quad], dtype);
#pragma unroll
    for (int i = 0; i < 4; ++i) x[quad][i] = rounded(finished(kFinishAdded, terms[0][i], x[quad][i], dtype), dtype);
    if (p.splits) store_run(stream, quad * stride, dtype, x[quad]);
    squares += dot(x[quad], x[quad]);
  }
  if (!normed) return;
  squares = sum_lanes<1, 32>(squares);
  if (threadIdx.x % 32 == 0) shares[threadIdx.x / 32] = squares;
  sync_block();
  float eight[8];
  read_floats(eight, shares + threadIdx.x % 4 * 8);
  squares = (eight[0] + eight[1]) + (eight[2] + eight[3]) + ((eight[4] + eight[5]) + (eight[6] + eight[7]));
  const float scale = inverse_rms(sum_lanes<1, 4>(squares), p.columns, p.norm.eps);
#pragma unroll
  for (int quad = 0; quad < Quads; ++quad) {
    if (first + quad * stride >= p.columns) break;
#pragma unroll
    for (int i = 0; i < 4; ++i) x[quad][i] *= scale * factors[quad][i];
    store_run(out, quad * stride, dtype, x[quad]);
  }
}

template <class Order>
SENNIT_DEVICE void settle(const SettleParams& p, int dtype) {
  p.columns <= 4 * blockDim.x ? settle_quads<Order, 1>(p, dtype) : settle_quads<Order, kMostQuads>(p, dtype);
}

}  // namespace sennit::decoder
