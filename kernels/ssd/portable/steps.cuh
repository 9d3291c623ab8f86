// A piece's steps and decays for one head. Every kernel works them out again from dt, in one warp and while its squares
// load, which is cheaper than a table of them.
#pragma once

#include "ssd/portable/pieces.cuh"
#include "ssd/running_sums.cuh"
#include "ssd/step.cuh"

namespace sennit::ssd::portable {

// Past the piece's end, steps are 0.
struct alignas(16) Steps {
  float step[kSide];
  float high[kSide], low[kSide];  // their sum is a, in base 2
  float entering[kSide];          // e
  float leaving[kSide];           // w
  float written[kSide];           // w d

  SENNIT_DEVICE float whole_decay() const { return entering[kSide - 1]; }
};

// A token's a. Fast decay takes it into the thousands, where one float would cost L three digits that fp32 operands
// have.
template <class T>
struct Level {
  float high, low;

  SENNIT_DEVICE Level(const Steps& steps, int token)
      : high(steps.high[token]), low(sizeof(T) == 4 ? steps.low[token] : 0.0f) {}

  SENNIT_DEVICE float decay_since(const Level& earlier) const {
    return fast_exp2(sizeof(T) == 4 ? high - earlier.high + (low - earlier.low) : high - earlier.high);
  }
};

// What a warp reads to make them. Lane l has tokens 2 l and the next.
struct RawSteps {
  Element dt[2], a, bias;

  template <class T>
  SENNIT_DEVICE void fetch(const ScanInputs& in, const Piece<T>& piece, int head) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = piece.token + min(2 * square_lane() + i, piece.count - 1);
      dt[i].fetch(in.dt.data, row_index(in.dt, piece.batch, token, head), in.dt.dtype);
    }
    a.fetch(in.a.data, head, in.a.dtype);
    if (in.dt_bias.data) bias.fetch(in.dt_bias.data, head, in.dt_bias.dtype);
  }

  SENNIT_DEVICE void write(Steps& steps, const ScanInputs& in, int count) const {
    const int first = 2 * square_lane();
    const float rate = a.value(in.a.dtype), shift = bias.value(in.dt_bias.dtype);
    float step[2];
    double sums[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float active = activate_step(dt[i].value(in.dt.dtype) + shift, in.rule).value;
      step[i] = first + i < count ? active : 0.0f;
      sums[i] = first + i < count ? log2_decay(active, rate) : 0.0f;
    }
    const double total = running_sums(sums);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float high = static_cast<float>(sums[i]), leaving = fast_exp2(static_cast<float>(total - sums[i]));
      steps.step[first + i] = step[i];
      steps.high[first + i] = high;
      steps.low[first + i] = static_cast<float>(sums[i] - high);
      steps.entering[first + i] = fast_exp2(high);
      steps.leaving[first + i] = leaving;
      steps.written[first + i] = leaving * step[i];
    }
  }
};

// The block's first warp fills them in.
template <class T>
SENNIT_DEVICE void load_steps(Steps& steps, const ScanInputs& in, const Piece<T>& piece, int head) {
  if (threadIdx.x >= 32) return;
  RawSteps raw;
  raw.fetch(in, piece, head);
  raw.write(steps, in, piece.count);
}

// The block's last two warps read D, or 0, for 64 channels from `first` on.
SENNIT_DEVICE void load_skips(float (&skips)[kSide], const ScanInputs& in, int head, int first) {
  const int own = threadIdx.x - (kSquareThreads - kSide), channel = min(first + own, in.head_size - 1);
  if (own >= 0) skips[own] = load_or_zero(in.d, in.d_per_channel ? head * in.head_size + channel : head);
}

// Lane l gives tokens 2 l and the next of a piece. Each gets the sum from itself to the end.
SENNIT_DEVICE void sum_from_end(float (&x)[2]) {
  float mirrored[2] = {shuffle_xor(x[1], 31), shuffle_xor(x[0], 31)};
  running_sums(mirrored);
  x[0] = shuffle_xor(mirrored[1], 31);
  x[1] = shuffle_xor(mirrored[0], 31);
}

}  // namespace sennit::ssd::portable
