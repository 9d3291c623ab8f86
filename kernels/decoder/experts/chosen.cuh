// Multiplies each pair's input by its expert's matrix, and reads no other expert.
//
// There is a column of blocks for each pair. That of an expert's first pair serves all of its tokens, and the others
// end at once. A block copies a slab of rows to shared memory, and a warp multiplies 8 of them over a share of the
// columns, with the tokens as the rows of A. A lane reads 8 adjacent columns of both operands, which permutes the
// summed index alike.
//
// The first product lets the next kernel start only after its own wait. So the second may read the choice before it
// waits, and its weights stream in behind the first one's.
#pragma once

#include "decoder/common.cuh"
#include "decoder/experts/params.cuh"
#include "primitives/async_copy.cuh"

namespace sennit::decoder::experts {

constexpr int kWarps = kChosenThreads / 32;

// The pair with this expert of token lane / 4, or -1.
SENNIT_DEVICE int find_pair(const ChosenParams& p, int64_t expert) {
  const int token = threadIdx.x % 32 / 4;
  int found = -1;
#pragma unroll 4
  for (int k = threadIdx.x % 4; token < p.tokens && k < p.top_k; k += 4) {
    if (p.chosen[token * p.top_k + k] == expert) found = token * p.top_k + k;
  }
  found = max(found, shuffle_xor(found, 1));
  return max(found, shuffle_xor(found, 2));
}

// Threads that are `step` apart copy a row.
SENNIT_DEVICE void request_row(uint8_t* target, const void* matrix, int64_t row, int bytes, int thread, int step) {
  const uint8_t* source = static_cast<const uint8_t*>(matrix) + row * bytes;
#pragma unroll 4
  for (int at = 16 * thread; at < bytes; at += 16 * step) copy_async(shared_address(target) + at, source + at);
}

template <class Order>
SENNIT_DEVICE void multiply_chosen(const ChosenParams& p, int dtype) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, slab_rows = 8 * kWarps / p.splits;
  const int bytes = 2 * p.columns, pitch = (bytes + 127) / 128 * 128 + kRowGap;
  const bool gated = p.activation == kSwiglu, is_second = p.activation == kKeep;
  auto* shares = &shared_memory<Vector<float, 2>>();
  uint8_t *slab = reinterpret_cast<uint8_t*>(shares + kChosenThreads), *inputs = slab + slab_rows * pitch;
  if (!is_second) Order::wait();
  Order::release();

  const int64_t expert = p.chosen[blockIdx.y];
  const int own = find_pair(p, expert);
  if (p.tokens > 1 && ballot(own >= 0 && own < static_cast<int>(blockIdx.y))) return Order::wait();
  // In a gated slab, the gate's rows alternate with those that they multiply.
  for (int slot = warp; slot < slab_rows; slot += kWarps) {
    const int place = blockIdx.x * slab_rows + slot, row = min(place >> gated, p.rows - 1);
    const int64_t first = gated ? (2 * expert + place % 2) * p.rows : expert * p.rows;
    request_row(slab + slot * pitch, p.weight, first + row, bytes, lane, 32);
  }
  if (is_second) Order::wait();
  for (int token = 0; token < p.tokens; ++token) {
    const int pair = shuffle(own, 4 * token);
    if (pair >= 0)
      request_row(inputs + token * pitch, p.x, is_second ? pair : token, bytes, threadIdx.x, kChosenThreads);
  }
  copy_commit();
  copy_wait<0>();
  sync_block();

  const int tile = warp / p.splits, split = warp % p.splits;
  const uint8_t *x = inputs + lane / 4 * pitch, *weights = slab + (8 * tile + lane / 4) * pitch;
  float sums[2][4] = {};
#pragma unroll 4
  for (int first = 64 * split; first < bytes; first += 64 * p.splits) {
    const int at = first + lane % 4 * 16;
    Piece a = {}, b = {};
    if (at < bytes) b = *reinterpret_cast<const Piece*>(weights + at);
    if (at < bytes && own >= 0) a = *reinterpret_cast<const Piece*>(x + at);
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      const uint32_t fragment[4] = {a.at[2 * k], 0, a.at[2 * k + 1], 0};
      mma_in(dtype, sums[k], fragment, b.at[2 * k], b.at[2 * k + 1]);
    }
  }
  shares[threadIdx.x] = {sums[0][0] + sums[1][0], sums[0][1] + sums[1][1]};
  sync_block();
  if (split > 0 || own < 0) return;

  float values[2] = {};
  for (int other = 0; other < p.splits; ++other) {
    const auto share = shares[threadIdx.x + 32 * other];
    values[0] += share.at[0], values[1] += share.at[1];
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = (blockIdx.x * slab_rows + 8 * tile + lane % 4 * 2 + i) >> gated;
    float value = rounded(values[i], dtype);
    if (gated) value = rounded(silu(value).value, dtype) * rounded(values[1], dtype);
    if (p.activation == kSquaredRelu) value = value < 0.0f ? 0.0f : value * value;
    if (row < p.rows && !(gated && i == 1)) store_float(p.out, int64_t{own} * p.rows + row, dtype, value);
  }
}

}  // namespace sennit::decoder::experts
