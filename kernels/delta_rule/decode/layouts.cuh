// How a block's Width threads hold 32 values x Width keys of a state. Each has 8 runs of 4 numbers that are neighbours
// in memory, and 8 lanes together cover 128 bytes of fp32. A layout also advances its state by one token:
//   S' = S * decay      e = b (v - S' k)      o = S' q + <k, q> e      S = S' + e k^T
// so that both sums over the keys are taken at once.
#pragma once

#include "delta_rule/decode/params.cuh"
#include "delta_rule/recurrence/inputs.cuh"
#include "primitives/barrier.cuh"

namespace sennit::delta_rule::decode {

using Runs = float[8][4];

// One token in shared memory. Its q and k are as they came: their norms are applied to the sums.
template <int Width>
struct alignas(16) Token {
  float q[Width];
  float k[Width];
  float decay[Width];
  float v[kDecodeValues];
  float products[Width / 32][4];              // each warp's share of <q, q>, <k, k> and <q, k>
  float recalled[Width / 32][kDecodeValues];  // and of S' k, where a row spans warps
  float read[Width / 32][kDecodeValues];      // and of S' q
};

// The numbers that all rows share.
struct Factors {
  float q, k, b, overlap;

  // What multiplies the raw k in the update of a row.
  SENNIT_DEVICE float written(float v, float recalled) const { return b * k * fmaf(-k, recalled, v); }
  SENNIT_DEVICE float output(float read, float written) const { return q * fmaf(written, overlap, read); }
};

// A thread's result: o for one of the block's values, or nothing if `value` is negative.
struct Output {
  int value;
  float o;
};

// For states [V, K]. A thread has 16 keys of each of two values, and a row stays inside a warp.
template <int Width>
struct AlongKeys {
  static constexpr bool kKeysAdjoin = true;
  static constexpr int kLanes = Width / 16;

  // Where a run starts, from the thread's first run and from the block's corner.
  static SENNIT_DEVICE int value_step(int run) { return run / 4 * 16; }
  static SENNIT_DEVICE int key_step(int run) { return run % 4 * kLanes * 4; }
  static SENNIT_DEVICE int value(int run) { return threadIdx.x / kLanes + value_step(run); }
  static SENNIT_DEVICE int key(int run) { return threadIdx.x % kLanes * 4 + key_step(run); }

  static SENNIT_DEVICE Output advance(Runs& state, Token<Width>& token, const Factors& factors) {
    float k[4][4], recalled[2] = {}, read[2] = {};
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      float q[4], decay[4];
      read_floats(q, token.q + key(run));
      read_floats(k[run], token.k + key(run));
      read_floats(decay, token.decay + key(run));
#pragma unroll
      for (int row = 0; row < 2; ++row) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float decayed = state[4 * row + run][i] *= decay[i];
          recalled[row] = fmaf(decayed, k[run][i], recalled[row]);
          read[row] = fmaf(decayed, q[i], read[row]);
        }
      }
    }
    float o[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float written = factors.written(token.v[value(4 * row)], sum_lanes<1, kLanes>(recalled[row]));
      o[row] = factors.output(sum_lanes<1, kLanes>(read[row]), written);
#pragma unroll
      for (int i = 0; i < 16; ++i) state[4 * row + i / 4][i % 4] += written * k[i / 4][i % 4];
    }
    const int lane = threadIdx.x % kLanes;
    return {lane < 2 ? value(4 * lane) : -1, lane == 0 ? o[0] : o[1]};
  }
};

// For states [K, V]. A thread has 4 values of each of 8 keys, and a row spans all warps.
template <int Width>
struct AlongValues {
  static constexpr bool kKeysAdjoin = false;

  static SENNIT_DEVICE int value_step(int) { return 0; }
  static SENNIT_DEVICE int key_step(int run) { return run; }
  static SENNIT_DEVICE int value(int) { return threadIdx.x % 8 * 4; }
  static SENNIT_DEVICE int key(int run) { return threadIdx.x / 8 * 8 + run; }

  static SENNIT_DEVICE Output advance(Runs& state, Token<Width>& token, const Factors& factors) {
    float q[8], k[8], decay[8], recalled[4] = {}, read[4] = {};
    read_floats(q, token.q + key(0));
    read_floats(k, token.k + key(0));
    read_floats(decay, token.decay + key(0));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int run = 0; run < 8; ++run) {
        const float decayed = state[run][i] *= decay[run];
        recalled[i] = fmaf(decayed, k[run], recalled[i]);
        read[i] = fmaf(decayed, q[run], read[i]);
      }
      recalled[i] = sum_lanes<8, 32>(recalled[i]);
      read[i] = sum_lanes<8, 32>(read[i]);
    }
    if (threadIdx.x % 32 < 8) {
      write_floats(&token.recalled[threadIdx.x / 32][value(0)], recalled);
      write_floats(&token.read[threadIdx.x / 32][value(0)], read);
    }
    sync_block();

    // Every warp finishes all 32 rows, one in each lane.
    const int lane = threadIdx.x % 32;
    float row_recalled = token.recalled[0][lane], row_read = token.read[0][lane];
#pragma unroll
    for (int warp = 1; warp < Width / 32; ++warp) {
      row_recalled += token.recalled[warp][lane];
      row_read += token.read[warp][lane];
    }
    const float row_written = factors.written(token.v[lane], row_recalled);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float written = shuffle(row_written, value(0) + i);
#pragma unroll
      for (int run = 0; run < 8; ++run) state[run][i] += written * k[run];
    }
    return {threadIdx.x < 32 ? lane : -1, factors.output(row_read, row_written)};
  }
};

}  // namespace sennit::delta_rule::decode
