// One token of the gated delta rule and the gated norm after it. A block owns a value head, and a thread four columns
// of a few rows of its state S [K, V]. With d the decay and q and k normalised,
//   e = beta (v - d S^T k)      y = d S^T q + (k . q) e      S <- d S + k e^T
// so both products are with the old state, and share one sum over the block.
#pragma once

#include "decoder/common.cuh"

namespace sennit::decoder {

struct DeltaShared {
  float by_key[4 * kDeltaThreads];  // [groups of rows, V]
  float by_query[4 * kDeltaThreads];
  float q[kHeadThreads];
  float k[kHeadThreads];
  float error[kHeadThreads];
  float squares[32];
};
static_assert(sizeof(DeltaShared) == kDeltaSharedBytes);

template <class Order>
SENNIT_DEVICE void delta_step(const DeltaStepParams& p, int dtype) {
  Order::release();
  DeltaShared& shared = shared_memory<DeltaShared>();
  const int head = blockIdx.x, thread = threadIdx.x, keys = p.key_size, values = p.value_size;
  const int groups = min(4 * kDeltaThreads / values, keys), group = 4 * thread / values, column = 4 * thread % values;
  const int q_start = head / (p.value_heads / p.key_heads) * keys, k_start = q_start + p.key_heads * keys;
  const int own = min(thread, values - 1), output = head * values + own;
  const int rows = group < groups ? (keys - group + groups - 1) / groups : 0, pitch = groups * values;
  float* state = p.state + int64_t{head} * keys * values;
  for (int at = 32 * thread; at < keys * values; at += 32 * kDeltaThreads) prefetch_line(state + at);
  state += 4 * thread;
  const float rate = fast_exp(load_or_zero(p.a_log, head)), dt_bias = load_or_zero(p.dt_bias, head);
  const float norm_weight = load_or_zero(p.norm, own);

  Order::wait();
  Element q, k, a, b, v, z;
  if (thread < keys) {
    q.fetch(p.qkv, q_start + thread, dtype);
    k.fetch(p.qkv, k_start + thread, dtype);
  }
  a.fetch(p.a, head, dtype);
  b.fetch(p.b, head, dtype);
  v.fetch(p.qkv, 2 * p.key_heads * keys + output, dtype);
  z.fetch(p.z, output, dtype);
  float s[kDeltaRows][4] = {};
#pragma unroll
  for (int i = 0; i < kDeltaRows; ++i) {
    if (i < rows) read_floats(s[i], state + i * pitch);
  }
  if (thread < kHeadThreads) {
    shared.q[thread] = q.value(dtype);
    shared.k[thread] = k.value(dtype);
  }
  sync_block();

  float q_squares = 0.0f, k_squares = 0.0f, overlap = 0.0f;
  if (thread / 32 * 32 < values) {
#pragma unroll 4
    for (int i = thread % 32; i < keys; i += 32) {
      q_squares = fmaf(shared.q[i], shared.q[i], q_squares);
      k_squares = fmaf(shared.k[i], shared.k[i], k_squares);
      overlap = fmaf(shared.q[i], shared.k[i], overlap);
    }
    q_squares = sum_lanes<1, 32>(q_squares);
    k_squares = sum_lanes<1, 32>(k_squares);
    overlap = sum_lanes<1, 32>(overlap);
  }
  const float q_scale = fast_rsqrt((q_squares + 1e-6f) * keys), k_scale = fast_rsqrt(k_squares + 1e-6f);
  const float decay = fast_exp(-rate * softplus(a.value(dtype) + dt_bias).value);

  float by_key[4] = {}, by_query[4] = {};
#pragma unroll
  for (int i = 0; i < kDeltaRows; ++i) {
    const int row = i < rows ? group + i * groups : 0;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      by_key[j] = fmaf(s[i][j], shared.k[row], by_key[j]);
      by_query[j] = fmaf(s[i][j], shared.q[row], by_query[j]);
    }
  }
  write_floats(shared.by_key + 4 * thread, by_key);
  write_floats(shared.by_query + 4 * thread, by_query);
  sync_block();

  float y = 0.0f;
  if (thread < values) {
    float read = 0.0f;
#pragma unroll 8
    for (int g = 0; g < groups; ++g) {
      read += shared.by_key[g * values + thread];
      y += shared.by_query[g * values + thread];
    }
    const float error = sigmoid(b.value(dtype)).value * (v.value(dtype) - decay * k_scale * read);
    shared.error[thread] = error * k_scale;
    y = rounded(q_scale * fmaf(overlap * k_scale, error, decay * y), dtype);
  }
  const float scale = inverse_rms(sum_block<kDeltaThreads>(y * y, shared.squares), values, p.eps);
  if (thread < values) {
    store_float(p.y, output, dtype, y);
    store_float(p.gated, output, dtype, y * scale * norm_weight * silu(z.value(dtype)).value);
  }

  float error[4];
  read_floats(error, shared.error + column);
#pragma unroll
  for (int i = 0; i < kDeltaRows; ++i) {
    if (i >= rows) continue;
#pragma unroll
    for (int j = 0; j < 4; ++j) s[i][j] = fmaf(shared.k[group + i * groups], error[j], decay * s[i][j]);
    write_floats(state + i * pitch, s[i]);
  }
}

}  // namespace sennit::decoder
