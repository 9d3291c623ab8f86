// KDA's gate by itself. With x = g + dt_bias and rate = exp(a_log):
//   out = -rate softplus(x)      or with a lower bound      out = lower_bound sigmoid(rate x)
// A thread keeps its channels' weights and their gradients in registers. Its walker (the grid's y) takes every so many
// rows, a few at once so that their loads are in flight together.
#include "layer/channels.cuh"
#include "layer/decay/params.cuh"
#include "tiles/activations.cuh"

namespace sennit::layer {

struct Decay {
  float value, slope, a_log_slope;
};

SENNIT_DEVICE Decay decay(float x, float rate, float lower_bound) {
  if (lower_bound == 0.0f) {
    const Activation soft = softplus(x);
    return {-rate * soft.value, -rate * soft.slope, -rate * soft.value};
  }
  const Activation unit = sigmoid(rate * x);
  const float slope = lower_bound * rate * unit.slope;
  return {lower_bound * unit.value, slope, slope == 0.0f ? 0.0f : slope * x};
}

// A thread's channels of one row: a piece of any dtype but fp64, or a single element of any dtype and strides.
template <int N>
struct Share {
  Run<N> run;
  SENNIT_DEVICE void fetch(const ChannelRows& of, Stack at, int c) { run.fetch(of.data, at.start(of) + c, of.dtype); }
  SENNIT_DEVICE void unpack(float (&x)[N], int dtype) const { run.unpack(x, dtype); }
  static SENNIT_DEVICE void store(const ChannelRows& of, Stack at, int c, const float (&x)[N]) {
    if (of.data) store_run(of.data, at.start(of) + c, of.dtype, x);
  }
};
template <>
struct Share<1> {
  float value;
  SENNIT_DEVICE void fetch(const ChannelRows& of, Stack at, int c) { value = at.read(of, c); }
  SENNIT_DEVICE void unpack(float (&x)[1], int) const { x[0] = value; }
  static SENNIT_DEVICE void store(const ChannelRows& of, Stack at, int c, const float (&x)[1]) {
    at.write(of, c, x[0]);
  }
};

template <int N, bool Backward>
SENNIT_DEVICE void walk_decays(const DecayParams& p) {
  constexpr int kRows = Backward ? 2 : 4;
  const int channel = (blockIdx.x * kDecayThreads + threadIdx.x) * N;
  if (channel >= p.channels) return;
  float rate[N], bias[N], sums[2][N] = {};
  load_weights(rate, p.a_log, 0, channel, 1, p.channels);
  load_weights(bias, p.dt_bias, 0, channel, 1, p.channels);
#pragma unroll
  for (float& each : rate) each = fast_exp(each);

  for (int first = blockIdx.y; first < p.rows; first += kRows * gridDim.y) {
    Share<N> g[kRows] = {}, incoming[kRows] = {};
    Stack at[kRows];
#pragma unroll
    for (int j = 0; j < kRows; ++j) {
      const int row = first + j * gridDim.y;
      at[j] = Stack::narrow(row, p.inner);
      if (row < p.rows) g[j].fetch(p.g, at[j], channel);
      if (row < p.rows && Backward) incoming[j].fetch(p.out, at[j], channel);
    }
#pragma unroll
    for (int j = 0; j < kRows; ++j) {
      if (first + j * static_cast<int>(gridDim.y) >= p.rows) break;
      float x[N], dout[N];
      g[j].unpack(x, p.g.dtype);
      incoming[j].unpack(dout, kFloat32);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const Decay a = decay(x[i] + bias[i], rate[i], p.lower_bound);
        x[i] = Backward ? dout[i] * a.slope : a.value;
        if (Backward) sums[0][i] = fmaf(dout[i], a.a_log_slope, sums[0][i]), sums[1][i] += x[i];
      }
      Share<N>::store(Backward ? p.dg : p.out, at[j], channel, x);
    }
  }
#pragma unroll
  for (int plane = 0; plane < 2; ++plane) {
    if (!p.parts[plane]) continue;
#pragma unroll
    for (int i = 0; i < N; ++i) p.parts[plane][int64_t{blockIdx.y} * p.channels + channel + i] = sums[plane][i];
  }
}

SENNIT_KERNEL(kDecayThreads, kDecayBlocks) layer_decay_forward(SENNIT_PARAMS(DecayParams) p) {
  walk_decays<kPieceChannels, false>(p);
}
SENNIT_KERNEL(kDecayThreads, kDecayBlocks) layer_decay_backward(SENNIT_PARAMS(DecayParams) p) {
  walk_decays<kPieceChannels, true>(p);
}
SENNIT_KERNEL(kDecayThreads, kDecayBlocks) layer_decay_forward_any(SENNIT_PARAMS(DecayParams) p) {
  walk_decays<1, false>(p);
}
SENNIT_KERNEL(kDecayThreads, kDecayBlocks) layer_decay_backward_any(SENNIT_PARAMS(DecayParams) p) {
  walk_decays<1, true>(p);
}

}  // namespace sennit::layer
