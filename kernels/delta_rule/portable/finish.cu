// The sums that span blocks of gradients.cu. Each is taken in a fixed order, so the results repeat bit for bit.
#include "delta_rule/portable/sequences.cuh"
#include "delta_rule/recurrence/inputs.cuh"
#include "primitives/barrier.cuh"

namespace sennit::delta_rule::portable {

constexpr int kFinishWarps = kPortableFinishThreads / 32;

// A warp covers 256 channels as two runs of 4 for each lane.
SENNIT_DEVICE int run_start(int run) { return run * 128 + threadIdx.x % 32 * 4; }

// Adds the gradients of y = factor * norm * x over a key head's value heads, and writes that of x.
SENNIT_DEVICE void finish_row(const Recurrence& in, int row, int key_head, const TokenRows& x, float norm, float factor,
                              const float* head_gradients, void* result) {
  const int64_t pair = static_cast<int64_t>(row) * in.key_heads + key_head;
  float unit[2][4] = {}, sum[2][4] = {};
#pragma unroll
  for (int run = 0; run < 2; ++run) {
    if (run_start(run) >= in.key_size) break;
    Run<4> raw;
    raw.fetch(x.data, row_index(x, row / in.tokens, row % in.tokens, key_head) + run_start(run), x.dtype);
#pragma unroll 1
    for (int member = 0; member < in.group; ++member) {
      float share[4];
      read_floats(share, head_gradients + (pair * in.group + member) * in.key_size + run_start(run));
#pragma unroll
      for (int i = 0; i < 4; ++i) sum[run][i] += share[i];
    }
    raw.unpack(unit[run], x.dtype);
#pragma unroll
    for (int i = 0; i < 4; ++i) unit[run][i] *= norm;
  }
  const float parallel = sum_lanes<1, 32>(dot(unit[0], sum[0]) + dot(unit[1], sum[1]));
#pragma unroll
  for (int run = 0; run < 2; ++run) {
    if (run_start(run) >= in.key_size) break;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sum[run][i] = factor * norm * (in.normalize ? fmaf(-parallel, unit[run][i], sum[run][i]) : sum[run][i]);
    }
    store_run(result, pair * in.key_size + run_start(run), x.dtype, sum[run]);
  }
}

// Adds the shares of a scalar gate's dg, for each value head of a (row, key head).
SENNIT_DEVICE void finish_scalar_gate(const PortableGradientParams& p, int64_t pair) {
  const Recurrence& in = p.inputs;
  const int slabs = count_key_slabs(in);
#pragma unroll 1
  for (int member = threadIdx.x % 32; member < in.group; member += 32) {
    const int64_t value_pair = pair * in.group + member;
    float sum = 0.0f;
#pragma unroll 1
    for (int slab = 0; slab < slabs; ++slab) sum += p.gate_shares[value_pair * slabs + slab];
    store_float(p.dg, value_pair, in.g.dtype, sum);
  }
}

}  // namespace sennit::delta_rule::portable

using namespace sennit;
using namespace sennit::delta_rule;
using namespace sennit::delta_rule::portable;

// dq, dk and a scalar gate's dg. A warp takes one (row, key head).
SENNIT_KERNEL(kPortableFinishThreads, 6) portable_finish_keys(SENNIT_PARAMS(PortableGradientParams) p) {
  const Recurrence& in = p.inputs;
  const int64_t pair = static_cast<int64_t>(blockIdx.x) * kFinishWarps + threadIdx.x / 32;
  const int row = static_cast<int>(pair / in.key_heads);
  const int key_head = static_cast<int>(pair - static_cast<int64_t>(row) * in.key_heads);
  if (row >= p.rows) return;
  if (p.table && (row < p.table[0].token || row >= p.table[in.sequences].token)) return;
  finish_row(in, row, key_head, in.q, p.norms[2 * pair], in.scale, p.head_dq, p.dq);
  finish_row(in, row, key_head, in.k, p.norms[2 * pair + 1], 1.0f, p.head_dk, p.dk);
  if (p.gate_shares) finish_scalar_gate(p, pair);
}

// ddt_bias and dA_log. A block takes one head, and a thread one channel.
SENNIT_KERNEL(kPortableFinishThreads, 1) portable_finish_gate(SENNIT_PARAMS(PortableGateSumParams) p) {
  const Recurrence& in = p.inputs;
  const int head = blockIdx.x;
  const int key = threadIdx.x;
  const auto put = [&](const DenseArray& to, int index, float x) {
    if (to.data) store_float(to.data, index, to.dtype, p.extra_rows ? x + load_or_zero(to, index) : x);
  };
  float d_bias = 0.0f, d_a_log = 0.0f;
  if (key < p.width) {
    const int chunks = p.extra_rows ? p.extra_rows : total_chunks(in, p.table);
#pragma unroll 8
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const float* partials = p.partials + (static_cast<int64_t>(chunk) * in.value_heads + head) * 2 * p.width;
      d_bias += partials[key];
      d_a_log += partials[p.width + key];
    }
    if (!p.scalar_gate) put(p.d_dt_bias, head * p.width + key, d_bias);
  }

  float (&warp_sums)[kFinishWarps][2] = shared_memory<float[kFinishWarps][2]>();
  d_a_log = sum_lanes<1, 32>(d_a_log);
  d_bias = sum_lanes<1, 32>(d_bias);
  if (key % 32 == 0) write_floats<2>(warp_sums[key / 32], {d_a_log, d_bias});
  sync_block();
  if (key != 0) return;
  for (int warp = 1; warp < kFinishWarps; ++warp) {
    d_a_log += warp_sums[warp][0];
    d_bias += warp_sums[warp][1];
  }
  put(p.d_a_log, head, d_a_log);
  if (p.scalar_gate) put(p.d_dt_bias, head, d_bias);
}
