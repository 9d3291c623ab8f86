// Multiplies each pair's input by its expert's matrix, and reads no other expert.
//
// A block owns some rows of one expert, and serves all of its pairs, 8 at a time. A warp owns 16 rows and a share of
// the columns. The weights go from memory straight to the tensor cores as their A operand, and the pairs are B. A lane
// loads 8 adjacent columns of both, which permutes the summed index alike in the two.
#pragma once

#include "decoder/common.cuh"
#include "decoder/experts/params.cuh"

namespace sennit::decoder::experts {

// Walks the pairs of one expert in their order. Every warp has its own copy.
struct Walk {
  int first = -32;
  uint32_t found = 0;

  // The next pair, or -1.
  SENNIT_DEVICE int next(const ChosenParams& p, int expert) {
    const int lane = threadIdx.x % 32;
    while (!found && first + 32 < p.pairs) {
      first += 32;
      found = ballot(first + lane < p.pairs && p.chosen[first + lane] == expert);
    }
    if (!found) return -1;
    const uint32_t lowest = found & (0 - found);
    found ^= lowest;
    return first + (float_bits(static_cast<float>(lowest)) >> 23) - 127;
  }
};

SENNIT_DEVICE void multiply_rows(float (&sums)[4], const uint16_t* upper, const uint16_t* lower, const uint16_t* x,
                                 int begin, int end, int dtype) {
  constexpr int kBatch = 4;
#pragma unroll 1
  for (int first = begin; first < end; first += 32 * kBatch) {
    const int column = first + threadIdx.x % 4 * 8;
    Piece a[kBatch][2] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (column + 32 * i >= end) continue;
      a[i][0] = *reinterpret_cast<const Piece*>(upper + column + 32 * i);
      a[i][1] = *reinterpret_cast<const Piece*>(lower + column + 32 * i);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      Piece b = {};
      if (x && column + 32 * i < end) b = *reinterpret_cast<const Piece*>(x + column + 32 * i);
#pragma unroll
      for (int k = 0; k < 4; k += 2) {
        const uint32_t fragment[4] = {a[i][0].at[k], a[i][1].at[k], a[i][0].at[k + 1], a[i][1].at[k + 1]};
        mma_in(dtype, sums, fragment, b.at[k], b.at[k + 1]);
      }
    }
  }
}

// With fewer pairs than experts there is a column of blocks for each pair, and that of an expert's first pair works.
template <class Order>
SENNIT_DEVICE void multiply_chosen(const ChosenParams& p, int dtype) {
  Order::release();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, split = warp % p.splits;
  const bool gated = p.activation == kSwiglu, by_pair = p.pairs < p.experts;
  const int tile = (blockIdx.x * (kChosenThreads / 32) + warp) / p.splits;
  const int row = tile * (gated ? 8 : 16) + lane / 4, upper = min(row, p.rows - 1);
  const int lower = gated ? p.rows + upper : min(row + 8, p.rows - 1);
  const int share = (p.columns + 32 * p.splits - 1) / (32 * p.splits) * 32;
  Order::wait();

  const int expert = by_pair ? static_cast<int>(p.chosen[blockIdx.y]) : blockIdx.y;
  Walk walk;
  int pair = walk.next(p, expert);
  if (expert < 0 || expert >= p.experts || (by_pair && pair != static_cast<int>(blockIdx.y))) return;
  const uint16_t* weight = static_cast<const uint16_t*>(p.weight) + int64_t{expert} * (p.rows << gated) * p.columns;
  Quad* shares = &shared_memory<Quad>();

  while (pair >= 0) {
    int own = -1;
    for (int place = 0; place < 8 && pair >= 0; ++place, pair = walk.next(p, expert)) {
      if (place == lane / 4) own = pair;
    }
    const uint16_t* x =
        own < 0 ? nullptr : static_cast<const uint16_t*>(p.x) + int64_t{own / p.pairs_per_row} * p.columns;
    Quad sums = {};
    multiply_rows(sums.at, weight + int64_t{upper} * p.columns, weight + int64_t{lower} * p.columns, x, split * share,
                  min(split * share + share, p.columns), dtype);
    shares[threadIdx.x] = sums;
    sync_block();
    if (split == 0) {
      for (int other = 1; other < p.splits; ++other) {
        const Quad more = shares[threadIdx.x + 32 * other];
#pragma unroll
        for (int i = 0; i < 4; ++i) sums.at[i] += more.at[i];
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int target = shuffle(own, (lane % 4 * 2 + i % 2) * 4), out_row = row + i / 2 * 8;
        if (target < 0 || out_row >= p.rows || (gated && i >= 2)) continue;
        float value = rounded(sums.at[i], dtype);
        if (gated) value = rounded(silu(value).value, dtype) * rounded(sums.at[i % 2 + 2], dtype);
        if (p.activation == kSquaredRelu) value = value < 0.0f ? 0.0f : value * value;
        store_float(p.out, int64_t{target} * p.rows + out_row, dtype, value);
      }
    }
    if (pair >= 0) sync_block();
  }
}

// A thread owns one column of a token, and adds its parts in their order.
template <class Order>
SENNIT_DEVICE void mix(const MixParams& p, int dtype) {
  Order::release();
  const int64_t token = blockIdx.x;
  const int column = blockIdx.y * kMixThreads + threadIdx.x;
  const int64_t at = token * p.width + column;
  Order::wait();
  if (column >= p.width) return;
  const float residual = p.residual ? load_float(p.residual, at, dtype) : 0.0f;
  float shared = p.shared ? load_float(p.shared, at, dtype) : 0.0f, sum = 0.0f;
  const float gate = p.shared_gate ? load_float(p.shared_gate, token, dtype) : 0.0f;
#pragma unroll 8
  for (int i = 0; i < p.count; ++i) {
    const int64_t pair = token * p.count + i;
    const float weight = p.weights.data ? load_float(p.weights.data, pair, p.weights.dtype) : 1.0f;
    sum = fmaf(weight, load_float(p.parts, pair * p.width + column, dtype), sum);
  }
  if (p.shared_gate) shared *= sigmoid(gate).value;
  store_float(p.out, at, dtype, residual + (sum + shared));
}

}  // namespace sennit::decoder::experts
