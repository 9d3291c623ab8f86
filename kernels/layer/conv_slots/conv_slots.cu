// The causal convolution of an engine's sequences (z), whose histories lie in the first columns of their slots. A
// thread takes a few channels (x) through the tokens. It reads a token before it writes its result, and the whole
// history before it writes the slot, so both may be overwritten. A step is too short to bear a second launch, so each
// block checks its own passage. These kernels take the calls that those of step.cuh do not.
#include "layer/channels.cuh"
#include "layer/conv_slots/params.cuh"
#include "slots/passage.cuh"
#include "tiles/activations.cuh"

namespace sennit::layer {

// Eight neighbours, in one access. The weight [dim, 4] and the bias are dense, and aligned to them.
template <int Dtype>
struct Neighbours {
  static constexpr int kCount = kPieceChannels;
  using Values = float[kCount];
  const int first, end;

  SENNIT_DEVICE explicit Neighbours(int channels)
      : first((blockIdx.x * kConvThreads + threadIdx.x) * kCount), end(channels) {}

  SENNIT_DEVICE void load(Values& x, const ChannelRows& of, int batch, int row) const {
    Pieces<Dtype>::load(x, of, Pieces<Dtype>::index(of, batch, row, first));
  }
  SENNIT_DEVICE void store(const ChannelRows& of, int batch, int row, const Values& x) const {
    Pieces<Dtype>::store(of, Pieces<Dtype>::index(of, batch, row, first), x);
  }
  SENNIT_DEVICE int width(const ConvFilter&) const { return kTaps; }
  SENNIT_DEVICE void load_filter(Values (&w)[kTaps], Values& bias, const ConvFilter& filter) const {
    Run<kCount> raw[kTaps], raw_bias;
#pragma unroll
    for (int k = 0; k < kTaps; ++k) raw[k].fetch(filter.weight.data, first * kTaps + k * kCount, filter.weight.dtype);
    if (filter.bias.data) raw_bias.fetch(filter.bias.data, first, filter.bias.dtype);
    raw_bias.unpack(bias, filter.bias.dtype);
#pragma unroll
    for (int k = 0; k < kTaps; ++k) {
      Values pair;
      raw[k].unpack(pair, filter.weight.dtype);
#pragma unroll
      for (int i = 0; i < kCount; ++i) w[kTaps - 1 - i % kTaps][2 * k + i / kTaps] = pair[i];
    }
  }
};

// Channels that lie a block's threads apart, in any strides and dtypes.
struct Spread {
  static constexpr int kCount = kSpreadChannels;
  using Values = float[kCount];
  const int first, end;

  SENNIT_DEVICE explicit Spread(int channels)
      : first(blockIdx.x * kConvThreads * kCount + threadIdx.x), end(channels) {}

  SENNIT_DEVICE void load(Values& x, const ChannelRows& of, int batch, int row) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int channel = first + i * kConvThreads;
      if (channel < end) x[i] = load_float(of.data, Singles::index(of, batch, row, channel), of.dtype);
    }
  }
  SENNIT_DEVICE void store(const ChannelRows& of, int batch, int row, const Values& x) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int channel = first + i * kConvThreads;
      if (channel < end) store_float(of.data, Singles::index(of, batch, row, channel), of.dtype, x[i]);
    }
  }
  SENNIT_DEVICE int width(const ConvFilter& filter) const { return filter.width; }
  SENNIT_DEVICE void load_filter(Values (&w)[kTaps], Values& bias, const ConvFilter& filter) const {
#pragma unroll
    for (int k = 0; k < kTaps; ++k) load_weights(w[k], filter.weight, filter.width - 1 - k, first, kConvThreads, end);
    load_weights(bias, filter.bias, 0, first, kConvThreads, end);
  }
};

template <class Channels>
SENNIT_DEVICE void convolve_sequence(const ConvSlotParams& p) {
  constexpr int kCount = Channels::kCount, kPast = kTaps - 1, kAhead = 4;
  using Values = float[kCount];
  const slots::SlotRequest& r = p.request;
  const int n = p.first_sequence + blockIdx.z;
  const bool valid = slots::has_valid_offsets(r, blockIdx.x == 0 && n == 0);
  const slots::Passage own = valid ? slots::checked_passage(r, n, blockIdx.x == 0) : slots::Passage{};
  const Channels channels(p.filter.channels);
  if (channels.first >= channels.end) return;
  const int batch = r.offsets.data ? 0 : n, start = r.offsets.data ? own.start : 0, length = own.end - own.start;

  const auto fill = [&](int from, int to, int step, bool spoilt) {
    Values filler;
#pragma unroll
    for (float& each : filler) each = spoilt ? kNaN : 0.0f;
#pragma unroll 1
    for (int t = from; t < to; t += step) channels.store(p.out, batch, t, filler);
  };
  fill((valid ? slots::first_spare(r) : 0) + n, r.tokens, r.sequences, !valid);
  if (!valid || own.source < 0) return fill(start, start + length, 1, own.source == slots::kSpoilt);

  // The history, oldest first, and then the next tokens. A load that is not needed repeats another, because a branch
  // around it would make the later ones wait.
  Values window[kPast + kAhead] = {}, w[kTaps], bias;
  const int past = channels.width(p.filter) - 1, computed = p.mends ? min(length, past) : length;
  const auto load_tokens = [&](int first, int end) {
#pragma unroll
    for (int k = 0; k < kAhead; ++k) channels.load(window[kPast + k], p.x, batch, start + min(first + k, end - 1));
  };
  load_tokens(0, computed);
#pragma unroll
  for (int back = 1; back <= kPast; ++back)
    channels.load(window[kPast - back], p.state, own.source, own.column + max(past - back, 0));
  channels.load_filter(w, bias, p.filter);
#pragma unroll
  for (int i = 0; i < kPast * kCount; ++i) {
    float& each = window[i / kCount][i % kCount];
    each = own.resumed ? each : 0.0f;
  }

  // Token t goes to column t + shift. With counts, all new tokens stay.
  const int shift = past - (r.counts.data ? 1 : length);
  const auto keep = [&](int t, const Values& x) {
    if (t + shift >= 0) channels.store(p.state, own.source, t + shift, x);
  };
#pragma unroll
  for (int back = 1; back <= kPast; ++back) keep(-back, window[kPast - back]);
#pragma unroll 1
  for (int first = 0; first < computed; first += kAhead) {
#pragma unroll
    for (int k = 0; k < kAhead; ++k) {
      if (first + k >= computed) break;
      Values y;
      assign(y, bias);
#pragma unroll
      for (int back = 0; back < kTaps; ++back) {
        if (back <= past) add_products(y, w[back], window[kPast + k - back]);
      }
#pragma unroll
      for (float& each : y) each = p.filter.silu ? silu(each).value : each;
      channels.store(p.out, batch, start + first + k, y);
      keep(first + k, window[kPast + k]);
    }
#pragma unroll
    for (int k = 0; k < kPast; ++k) assign(window[k], window[kAhead + k]);
    if (first + kAhead < computed) load_tokens(first + kAhead, computed);
  }
  if (const int rest = max(computed, -shift); rest < length) {
    load_tokens(rest, length);
#pragma unroll
    for (int k = 0; k < kPast; ++k) {
      if (rest + k < length) keep(rest + k, window[kPast + k]);
    }
  }
}

SENNIT_KERNEL(kConvThreads, 4) layer_conv_slots_bf16(SENNIT_PARAMS(ConvSlotParams) p) {
  convolve_sequence<Neighbours<kBFloat16>>(p);
}
SENNIT_KERNEL(kConvThreads, 4) layer_conv_slots_fp16(SENNIT_PARAMS(ConvSlotParams) p) {
  convolve_sequence<Neighbours<kFloat16>>(p);
}
SENNIT_KERNEL(kConvThreads, 4) layer_conv_slots_any(SENNIT_PARAMS(ConvSlotParams) p) { convolve_sequence<Spread>(p); }

}  // namespace sennit::layer
