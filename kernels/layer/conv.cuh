// The causal convolution and its backward. With w[k] the weight of the token k back:
//   v_t = bias + sum_k w[k] x_(t-k)      out_t = act(v_t)      g_t = dout_t act'(v_t)
//   dx_s = sum_k w[k] g_(s+k)            dw[k] = sum_t g_t x_(t-k)
// A thread keeps its channels' weights and last inputs in registers, and walks tiles of tokens. The grid's x covers the
// channels, and its y is as many walkers as the GPU holds at once, so that few partial sums of dw are written.
//
// A mask for each token says which taps count. The others are skipped, not multiplied by zero, so NaN stays in its
// sequence.
#pragma once

#include "layer/channels.cuh"
#include "primitives/barrier.cuh"
#include "tiles/activations.cuh"

namespace sennit::layer {

constexpr int kHistory = kTaps - 1;

template <int N>
struct ConvShared {
  // Bit k: the token k back counts. Bit kTaps + k: it does, and the token is this tile's own.
  uint8_t masks[kConvMaskBytes];
  union {
    alignas(16) float weights[kTaps + 1][kConvThreads * N];
    Piece rings[2][kConvDepth][kConvThreads];
  };
};

template <class Io>
struct Walker {
  static constexpr int N = Io::kCount;
  const ConvParams& p;
  ConvShared<N>& shared = shared_memory<ConvShared<N>>();
  const int channel = (blockIdx.x * kConvThreads + threadIdx.x) * N;
  const bool active = channel < p.filter.channels;
  float w[kTaps][N], bias[N];
  float x[kTaps][N];  // x[k] is the token k back
  int batch, start, end;

  // The weights pass through shared memory, so that neighbouring threads read neighbouring channels.
  SENNIT_DEVICE explicit Walker(const ConvParams& params) : p(params) {
    const ConvFilter& filter = p.filter;
#pragma unroll 1
    for (int k = 0; k <= kTaps; ++k) {
      float values[N] = {};
      load_weights(values, k < kTaps ? filter.weight : filter.bias, k < kTaps ? filter.width - 1 - k : 0,
                   blockIdx.x * kConvThreads * N + threadIdx.x, kConvThreads, filter.channels);
#pragma unroll
      for (int i = 0; i < N; ++i) shared.weights[k][i * kConvThreads + threadIdx.x] = values[i];
    }
    sync_block();
#pragma unroll
    for (int k = 0; k < kTaps; ++k) read_floats(w[k], &shared.weights[k][threadIdx.x * N]);
    read_floats(bias, &shared.weights[kTaps][threadIdx.x * N]);
  }

  SENNIT_DEVICE int64_t index(const ChannelRows& of, int row) const { return Io::index(of, batch, row, channel); }
  SENNIT_DEVICE Piece* slot(int ring, int t) const {
    return &shared.rings[ring][uint32_t(t) % kConvDepth][threadIdx.x];
  }

  SENNIT_DEVICE int mask_of(int t) const {
    if (t >= p.tokens) return 0;
    int mask = (1 << p.filter.width) - 1;
    if (!p.seq_idx.data) return mask;
    const auto id = [&](int token) {
      return load_index(p.seq_idx.data, int64_t{batch} * p.tokens + token, p.seq_idx.dtype);
    };
    const int64_t own = id(t);
#pragma unroll
    for (int k = 1; k < kTaps; ++k) mask &= id(max(t - k, 0)) == own ? ~0 : (1 << k) - 1;
    return own < 0 ? 0 : mask;
  }

  // The whole block calls this.
  SENNIT_DEVICE void enter(int64_t tile) {
    batch = tile / p.row_tiles;
    start = (tile - int64_t{batch} * p.row_tiles) * p.tile_tokens;
    end = min(start + p.tile_tokens, p.tokens);
    sync_block();
#pragma unroll 1
    for (int t = start + threadIdx.x; t < end + kHistory; t += kConvThreads) {
      const int mask = mask_of(t);
      shared.masks[t - start] = t < end ? mask << kTaps | mask : mask;
    }
    sync_block();
  }

  SENNIT_DEVICE void load_history() {
#pragma unroll
    for (int k = 1; k < kTaps; ++k) {
      const float zeros[N] = {};
      assign(x[k], zeros);
      if (start > 0) {
        Io::load(x[k], p.x, index(p.x, start - k));
      } else if (p.initial_states.data && k < p.filter.width) {
        Io::load(x[k], p.initial_states, index(p.initial_states, p.filter.width - 1 - k));
      }
    }
  }

  SENNIT_DEVICE void convolve(float (&v)[N], int mask) const {
    assign(v, bias);
    add_products(v, w[0], x[0]);
#pragma unroll
    for (int k = 1; k < kTaps; ++k) {
      if (mask >> k & 1) add_products(v, w[k], x[k]);
    }
  }

  SENNIT_DEVICE void shift() {
#pragma unroll
    for (int k = kHistory; k > 0; --k) assign(x[k], x[k - 1]);
  }
};

template <class Io>
SENNIT_DEVICE void conv_forward(const ConvParams& p) {
  constexpr int N = Io::kCount;
  Walker<Io> at(p);
  for (int64_t tile = blockIdx.y; tile < p.tiles; tile += gridDim.y) {
    at.enter(tile);
    if (!at.active) continue;
    int64_t ahead = at.index(p.x, at.start), out = at.index(p.out, at.start);
    const auto request = [&](int t) {
      Io::request(at.slot(0, t), p.x, ahead, t < at.end);
      Io::commit();
      ahead += p.x.row_stride;
    };
#pragma unroll 1
    for (int t = at.start; t < at.start + kConvDepth - 1; ++t) request(t);
    at.load_history();
#pragma unroll 4
    for (int t = at.start; t < at.end; ++t, out += p.out.row_stride) {
      const int mask = at.shared.masks[t - at.start];
      request(t + kConvDepth - 1);
      Io::template wait<kConvDepth - 1>();
      Io::take(at.x[0], at.slot(0, t), p.x, at.index(p.x, t), true);
      float v[N];
      at.convolve(v, mask);
      if (p.filter.silu) {
#pragma unroll
        for (int i = 0; i < N; ++i) v[i] = silu(v[i]).value;
      }
      const float zeros[N] = {};
      if (!mask) assign(v, zeros);
      Io::store(p.out, out, v);
      at.shift();
    }
    Io::template wait<0>();
  }
}

// Takes the current token's dout in g, and adds its shares to the gradients of its inputs, the taps and the bias.
template <class Io, int N>
SENNIT_DEVICE void spread_gradient(const Walker<Io>& at, int mask, bool activated, float (&g)[N], float (&dx)[kTaps][N],
                                   float (&sums)[kTaps + 1][N]) {
  if (activated) {
    float v[N];
    at.convolve(v, mask);
#pragma unroll
    for (int i = 0; i < N; ++i) g[i] *= silu(v[i]).slope;
  }
#pragma unroll
  for (int k = 0; k < kTaps; ++k) {
    if (mask >> k & 1) add_products(dx[k], at.w[k], g);
    if (mask >> (kTaps + k) & 1) add_products(sums[k], at.x[k], g);
  }
  if (mask >> kTaps & 1) add(sums[kTaps], g);
}

// Writes the gradient of input s, which is an initial state if s is negative. The final states are the last inputs.
template <class Io>
SENNIT_DEVICE void write_gradient(const Walker<Io>& at, int s, float (&dx)[Io::kCount]) {
  const ConvParams& p = at.p;
  const int history = p.filter.width - 1;
  if (p.d_final_states.data && s >= p.tokens - history) {
    float passed[Io::kCount];
    Io::load(passed, p.d_final_states, at.index(p.d_final_states, s - (p.tokens - history)));
    add(dx, passed);
  }
  if (s >= at.start) {
    if (p.dx.data) Io::store(p.dx, at.index(p.dx, s), dx);
  } else if (p.d_initial_states.data && s < 0 && s >= -history) {
    Io::store(p.d_initial_states, at.index(p.d_initial_states, s + history), dx);
  }
}

// A tile goes on for kHistory tokens past its end, to finish the gradients of its own inputs.
template <class Io>
SENNIT_DEVICE void conv_backward(const ConvParams& p) {
  constexpr int N = Io::kCount;
  Walker<Io> at(p);
  float sums[kTaps + 1][N] = {};
  for (int64_t tile = blockIdx.y; tile < p.tiles; tile += gridDim.y) {
    at.enter(tile);
    if (!at.active) continue;
    const int last = min(at.end + kHistory, p.tokens);
    int64_t x_ahead = at.index(p.x, at.start), out_ahead = at.index(p.out, at.start);
    const auto request = [&](int t) {
      Io::request(at.slot(0, t), p.x, x_ahead, t < last);
      Io::request(at.slot(1, t), p.out, out_ahead, t < last);
      Io::commit();
      x_ahead += p.x.row_stride;
      out_ahead += p.out.row_stride;
    };
#pragma unroll 1
    for (int t = at.start; t < at.start + kConvDepth - 1; ++t) request(t);
    at.load_history();
    float dx[kTaps][N] = {};  // dx[k] is that of the token k back, so far
#pragma unroll 4
    for (int t = at.start; t < at.end + kHistory; ++t) {
      const int mask = at.shared.masks[t - at.start];
      request(t + kConvDepth - 1);
      Io::template wait<kConvDepth - 1>();
      float g[N];
      Io::take(at.x[0], at.slot(0, t), p.x, at.index(p.x, t), t < last);
      Io::take(g, at.slot(1, t), p.out, at.index(p.out, t), t < last);
      // Nearly every token takes the first call, whose tests the compiler drops.
      if (mask == 0xff && p.filter.silu) {
        spread_gradient(at, 0xff, true, g, dx, sums);
      } else {
        spread_gradient(at, mask, p.filter.silu, g, dx, sums);
      }
      write_gradient(at, t - kHistory, dx[kHistory]);
      at.shift();
#pragma unroll
      for (int k = kHistory; k > 0; --k) assign(dx[k], dx[k - 1]);
      const float zeros[N] = {};
      assign(dx[0], zeros);
    }
    Io::template wait<0>();
  }
#pragma unroll
  for (int k = 0; k <= kTaps; ++k) {
    if (at.active && p.parts[k])
      write_floats(p.parts[k] + int64_t{blockIdx.y} * p.filter.channels + at.channel, sums[k]);
  }
}

}  // namespace sennit::layer
