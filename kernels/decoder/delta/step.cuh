// One token's convolution, gated delta rule and gated norm. Block (row, key head) owns that head's channels of the
// convolution, and takes its value heads in turn. A thread has four columns of a few rows of a state S [K, V]. With d
// the decay and q and k normalised,
//   e = beta (v - d S^T k)      y = d S^T q + (k . q) e      S <- d S + k e^T
// so both products are with the old state, and share one sum over the block.
#pragma once

#include "decoder/batch/rows.cuh"
#include "decoder/delta/columns.cuh"

namespace sennit::decoder {

struct DeltaShared {
  float by_key[4 * kDeltaThreads];  // [bands of rows, V]
  float by_query[4 * kDeltaThreads];
  float mixed[kDeltaChannels];  // q, k and v. Before the wait, their sums over the past.
  float taps[kDeltaChannels];   // for the new inputs
  float gates[kDeltaChannels];
  float scalars[kDeltaChannels / 2][2];  // each value head's decay and step size
  float factors[256];
  float error[256];
  float squares[32];
};
static_assert(sizeof(DeltaShared) == kDeltaSharedBytes);

template <class Order>
SENNIT_DEVICE void delta_step(const DeltaStepParams& p, int keys, int values, int dtype) {
  Order::release();
  DeltaShared& shared = shared_memory<DeltaShared>();
  const int thread = threadIdx.x, key_head = blockIdx.x, slot = p.slots[blockIdx.y];
  const int first_head = key_head * p.group, width = p.group * values, channels = 2 * keys + width;
  const int64_t first_out = (int64_t{blockIdx.y} * p.key_heads + key_head) * width;
  if (slot < 0) {
    Order::wait();
    for (int i = thread; i < width; i += kDeltaThreads) store_float(p.out, first_out + i, dtype, 0.0f);
    return;
  }
  const int bands = min(4 * kDeltaThreads / values, keys), band = 4 * thread / values, column = 4 * thread % values;
  const int pitch = bands * values;
  const auto has_row = [&](int i) {
    return bands * kDeltaRows == keys && pitch == 4 * kDeltaThreads || band < bands && band + i * bands < keys;
  };
  float* state = p.states + slot * p.slot_pitch + int64_t{first_head} * keys * values + 4 * thread;
  float s[kDeltaRows][4] = {};
  const auto load_state = [&] {
#pragma unroll
    for (int i = 0; i < kDeltaRows; ++i) {
      if (has_row(i)) read_floats(s[i], state + i * pitch);
    }
  };
  load_state();
  for (int at = keys * values + 32 * thread; p.prefetches && at < keys * width; at += 32 * kDeltaThreads) {
    prefetch_line(state - 4 * thread + at);
  }

  // The block counts its own channels of q, k and v in a row.
  const auto kind_of = [&](int i) { return (i >= keys) + (i >= 2 * keys); };
  const auto channel_of = [&](int i) {
    const int kind = kind_of(i);
    return kind * (p.key_heads - 1) * keys + key_head * (kind == 2 ? width : keys) + i;
  };
#pragma unroll 1
  for (int i = thread; i < channels; i += kDeltaThreads) {
    Channel channel(p.filters, slot, channel_of(i), true, dtype);
    shared.mixed[i] = channel.advance(0.0f);
    shared.taps[i] = channel.taps[0];
    channel.store(p.filters, slot, channel_of(i), dtype, 2);
  }
  if (thread < values) shared.factors[thread] = p.norm.offset + load_or_zero(p.norm.weight, thread);
  const int last = kDeltaThreads - 1 - thread, own_head = min(last, p.group - 1);
  const float rate = fast_exp(load_or_zero(p.a_log, first_head + own_head));
  const float dt_bias = load_or_zero(p.dt_bias, first_head + own_head);

  Order::wait();
  const float a = load_column(p.a, own_head, dtype), b = load_column(p.b, own_head, dtype);
#pragma unroll 1
  for (int i = thread; i < channels; i += kDeltaThreads) {
    const float z = load_column(p.z, min(i, width - 1), dtype);
    const float newest = load_column(p.inputs[kind_of(i)], i - kind_of(i) * keys, dtype);
    shared.mixed[i] = rounded(silu(fmaf(shared.taps[i], newest, shared.mixed[i])).value, dtype);
    shared.gates[i] = silu(z).value;
    store_float(p.filters.history, Channel::index_of(p.filters, slot, channel_of(i), 1), dtype, newest);
  }
  if (last < p.group)
    write_floats(shared.scalars[last], {fast_exp(-rate * softplus(a + dt_bias).value), sigmoid(b).value});
  sync_block();

  const float *q = shared.mixed, *k = q + keys;
  float q_squares = 0.0f, k_squares = 0.0f, overlap = 0.0f;
  if (thread / 32 * 32 < values) {
#pragma unroll 4
    for (int i = thread % 32; i < keys; i += 32) {
      q_squares = fmaf(q[i], q[i], q_squares);
      k_squares = fmaf(k[i], k[i], k_squares);
      overlap = fmaf(q[i], k[i], overlap);
    }
    q_squares = sum_lanes<1, 32>(q_squares);
    k_squares = sum_lanes<1, 32>(k_squares);
    overlap = sum_lanes<1, 32>(overlap);
  }
  const float q_scale = fast_rsqrt((q_squares + 1e-6f) * keys), k_scale = fast_rsqrt(k_squares + 1e-6f);

#pragma unroll 1
  for (int head = 0; head < p.group; ++head, state += keys * values) {
    if (head > 0) load_state();
    float by_key[4] = {}, by_query[4] = {};
#pragma unroll
    for (int i = 0; i < kDeltaRows; ++i) {
      const int row = has_row(i) ? band + i * bands : 0;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        by_key[j] = fmaf(s[i][j], k[row], by_key[j]);
        by_query[j] = fmaf(s[i][j], q[row], by_query[j]);
      }
    }
    write_floats(shared.by_key + 4 * thread, by_key);
    write_floats(shared.by_query + 4 * thread, by_query);
    sync_block();

    const float decay = shared.scalars[head][0];
    const int own = head * values + thread;
    float y = 0.0f;
    if (thread < values) {
      float read = 0.0f;
#pragma unroll 8
      for (int i = 0; i < bands; ++i) {
        read += shared.by_key[i * values + thread];
        y += shared.by_query[i * values + thread];
      }
      const float error = shared.scalars[head][1] * (k[keys + own] - decay * k_scale * read);
      shared.error[thread] = error * k_scale;
      y = rounded(q_scale * fmaf(overlap * k_scale, error, decay * y), dtype);
    }
    const float scale = inverse_rms(sum_block<kDeltaThreads>(y * y, shared.squares), values, p.norm.eps);
    if (thread < values)
      store_float(p.out, first_out + own, dtype, y * scale * shared.factors[thread] * shared.gates[own]);

    float error[4];
    read_floats(error, shared.error + column);
#pragma unroll
    for (int i = 0; i < kDeltaRows; ++i) {
      if (!has_row(i)) continue;
#pragma unroll
      for (int j = 0; j < 4; ++j) s[i][j] = fmaf(k[band + i * bands], error[j], decay * s[i][j]);
      write_floats(state + i * pitch, s[i]);
    }
  }
}

}  // namespace sennit::decoder
