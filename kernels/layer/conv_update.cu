// The causal convolution of a few new tokens, with its history in a state that is updated in place.
// A thread takes one channel (x) of one row of the batch (z) at a time. It has all that the first token needs in flight
// at once.
#include "layer/channels.cuh"
#include "slots/null.cuh"
#include "tiles/activations.cuh"

namespace sennit::layer {

SENNIT_DEVICE void update_channel(const ConvUpdateParams& p, int row, int64_t slot, int channel) {
  const ConvFilter& filter = p.filter;
  const auto index = [&](const ChannelRows& of, int64_t batch, int t) { return Singles::index(of, batch, t, channel); };
  const auto write = [&](const ChannelRows& of, int64_t batch, int t, float value) {
    store_float(of.data, index(of, batch, t), of.dtype, value);
  };
  if (slot < 0) {
#pragma unroll 1
    for (int t = 0; t < p.tokens; ++t) write(p.out, row, t, result_without(slot));
    return;
  }
  const bool ring = p.cache_seqlens.data;
  int next = ring ? load_index(p.cache_seqlens.data, row, p.cache_seqlens.dtype) % p.length : 0;
  if (next < 0) next += p.length;

  // Entry k is for the token k back. Those past the width repeat the last one, and are not used.
  Element weights[kTaps], inputs[kTaps], bias;
#pragma unroll
  for (int k = 0; k < kTaps; ++k) {
    const int back = min(k, filter.width - 1), place = next - back + (next < back ? p.length : 0);
    weights[k].fetch(filter.weight.data, index(filter.weight, 0, filter.width - 1 - back), filter.weight.dtype);
    if (k > 0) inputs[k].fetch(p.state.data, index(p.state, slot, place), p.state.dtype);
  }
  inputs[0].fetch(p.x.data, index(p.x, row, 0), p.x.dtype);
  if (filter.bias.data) bias.fetch(filter.bias.data, index(filter.bias, 0, 0), filter.bias.dtype);
  float w[kTaps], x[kTaps];
#pragma unroll
  for (int k = 0; k < kTaps; ++k) {
    w[k] = weights[k].value(filter.weight.dtype);
    x[k] = inputs[k].value(k > 0 ? p.state.dtype : p.x.dtype);
  }

  // Without a ring, what stays moves to the front, and the tokens follow it.
  if (!ring) {
    next = p.length - p.tokens;
#pragma unroll 1
    for (int j = 0; j < next; ++j) {
      const int back = next - j;
      float kept = back == 1 ? x[1] : back == 2 ? x[2] : x[3];
      if (back >= filter.width) kept = load_float(p.state.data, index(p.state, slot, j + p.tokens), p.state.dtype);
      write(p.state, slot, j, kept);
    }
  }
#pragma unroll 1
  for (int t = 0; t < p.tokens; ++t) {
    if (t > 0) x[0] = load_float(p.x.data, index(p.x, row, t), p.x.dtype);
    float v = bias.value(filter.bias.dtype);
#pragma unroll
    for (int k = 0; k < kTaps; ++k) v = k < filter.width ? fmaf(w[k], x[k], v) : v;
    write(p.out, row, t, filter.silu ? silu(v).value : v);
    if (next >= 0) write(p.state, slot, next, x[0]);
    if (++next == p.length) next = 0;
#pragma unroll
    for (int k = kTaps - 1; k > 0; --k) x[k] = x[k - 1];
  }
}

SENNIT_KERNEL(kConvThreads, 8) layer_conv_update(SENNIT_PARAMS(ConvUpdateParams) p) {
  const int channel = blockIdx.x * kConvThreads + threadIdx.x, row = p.first_row + blockIdx.z;
  if (channel < p.filter.channels) update_channel(p, row, row, channel);
}

// With slots. The grid may be narrower than the channels, so that one check of a slot serves more of them.
SENNIT_KERNEL(kConvThreads, 8) layer_conv_update_slots(SENNIT_PARAMS(ConvUpdateParams) p) {
  const int row = p.first_row + blockIdx.z, step = gridDim.x * kConvThreads;
  const int64_t slot = checked_slot_or_null(p.faults, p.slots, p.rows, row, p.slot_count, p.null_slot, blockIdx.x == 0);
#pragma unroll 1
  for (int channel = blockIdx.x * kConvThreads + threadIdx.x; channel < p.filter.channels; channel += step)
    update_channel(p, afresh(row), slot, channel);
}

}  // namespace sennit::layer
