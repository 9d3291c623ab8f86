// An activation of x, times y if there is one:
//   out = act(x) y      dx = dout y act'(x)      dy = dout act(x)
// Nothing is shared between elements, so a thread takes a few pieces and many blocks hide the latency. It reads all of
// its elements before it writes any, so a result may take the place of an input.
#pragma once

#include "layer/channels.cuh"
#include "tiles/activations.cuh"

namespace sennit::layer {

SENNIT_DEVICE Activation activate(int kind, float x) {
  if (kind == kGluSilu || kind == kGluSigmoid) return sigmoid_or_silu(x, kind == kGluSigmoid);
  if (kind == kGluSquared) return {x, 2.0f * fast_reciprocal(fast_rsqrt(x))};
  const float positive = x <= 0.0f ? 0.0f : x;
  return {positive * positive, 2.0f * positive};
}

// `write(tensor, values)` stores N results.
template <bool Backward, int N, class Write>
SENNIT_DEVICE void glu_run(const GluParams& p, int dtype, float (&x)[N], float (&y)[N], const float (&dout)[N],
                           Write write) {
  float slope[N], out[N];
  const auto activate_as = [&](int kind) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Activation gate = activate(kind, x[i]);
      x[i] = gate.value, slope[i] = gate.slope;
    }
  };
  if (p.kind == kGluSilu) {
    activate_as(kGluSilu);
  } else if (p.kind == kGluSigmoid) {
    activate_as(kGluSigmoid);
  } else if (p.kind == kGluSquaredRelu) {
    activate_as(kGluSquaredRelu);
  } else if (Backward) {
    activate_as(kGluSquared);
  }
  if (!Backward && p.activated.data) {
    round_run(x, dtype);
    write(p.activated, x);
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    y[i] = p.y.data ? y[i] : 1.0f;
    out[i] = !Backward && p.kind == kGluSum ? x[i] + y[i] : x[i] * y[i];
  }
  write(Backward ? p.again : p.out, out);
  if (Backward) {
#pragma unroll
    for (int i = 0; i < N; ++i) slope[i] *= dout[i] * y[i], x[i] *= dout[i];
    write(p.dx, slope);
    write(p.dy, x);
  }
}

template <int Dtype, bool Backward>
SENNIT_DEVICE void glu_pieces(const GluParams& p) {
  constexpr int N = kPieceChannels;
  const uint32_t first = blockIdx.x * (kGluThreads * kGluPieces) + threadIdx.x, count = p.count, width = p.width;
  Run<N> x[kGluPieces], y[kGluPieces], dout[kGluPieces];
  Stack at[kGluPieces];
  int channel[kGluPieces];
#pragma unroll
  for (int j = 0; j < kGluPieces; ++j) {
    const uint32_t piece = first + j * kGluThreads;
    at[j] = Stack::narrow(piece / width, p.inner), channel[j] = piece % width * N;
    if (piece < count) x[j].fetch(p.x.data, at[j].start(p.x) + channel[j], Dtype);
    if (piece < count && p.y.data) y[j].fetch(p.y.data, at[j].start(p.y) + channel[j], Dtype);
    if (piece < count && Backward) dout[j].fetch(p.out.data, at[j].start(p.out) + channel[j], Dtype);
  }
#pragma unroll
  for (int j = 0; j < kGluPieces; ++j) {
    if (first + j * kGluThreads >= count) return;
    float values[3][N];
    x[j].unpack(values[0], Dtype);
    y[j].unpack(values[1], Dtype);
    dout[j].unpack(values[2], Dtype);
    glu_run<Backward>(p, Dtype, values[0], values[1], values[2], [&](const ChannelRows& of, const float (&run)[N]) {
      if (of.data) store_run(of.data, at[j].start(of) + channel[j], Dtype, run);
    });
  }
}

// For any dtype, strides and width.
template <bool Backward>
SENNIT_DEVICE void glu_singles(const GluParams& p) {
#pragma unroll 1
  for (int j = 0; j < kGluPieces; ++j) {
    const int64_t element = (int64_t{blockIdx.x} * kGluPieces + j) * kGluThreads + threadIdx.x;
    if (element >= p.count) return;
    const Stack at = Stack::wide(element / p.width, p.inner);
    const int c = element % p.width;
    float x[1] = {at.read(p.x, c)}, y[1] = {at.read(p.y, c)}, dout[1] = {Backward ? at.read(p.out, c) : 0.0f};
    glu_run<Backward>(p, p.x.dtype, x, y, dout,
                      [&](const ChannelRows& of, const float (&run)[1]) { at.write(of, c, run[0]); });
  }
}

}  // namespace sennit::layer
