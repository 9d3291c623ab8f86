// Adds up what the backward's blocks found apart, in a fixed order.
#include "delta_rule/hopper/marked_shares.cuh"
#include "primitives/barrier.cuh"
#include "tiles/elements.cuh"
#include "tiles/fragment.cuh"

namespace sennit::delta_rule::hopper {

// dq (blockIdx.y = 0) and dk, over the value heads of each key head. A thread takes 8 channels.
SENNIT_KERNEL(kHelperThreads, 1) kda_hopper_sum_groups(SENNIT_PARAMS(GroupSumParams) p) {
  using Piece = Vector<uint32_t, 4>;
  const Piece* parts = reinterpret_cast<const Piece*>(blockIdx.y ? p.parts[1] : p.parts[0]);
  Piece* sums = reinterpret_cast<Piece*>(blockIdx.y ? p.sums[1] : p.sums[0]);
  const int64_t stride = int64_t(gridDim.x) * kHelperThreads;
  for (int64_t i = int64_t(blockIdx.x) * kHelperThreads + threadIdx.x; i < 16 * p.rows; i += stride) {
    Block sum;
    fill(sum, 0.0f);
    for (int head = 0; head < p.group; ++head) {
      const Piece part = parts[(i / 16 * p.group + head) * 16 + i % 16];
#pragma unroll
      for (int e = 0; e < 8; ++e) sum[e] += element(part.at, e);
    }
    Piece rounded;
    pack(rounded.at, sum);
    sums[i] = rounded;
  }
}

// ddt_bias (the first 128 threads) and dA_log of one head, over all of its blocks.
SENNIT_KERNEL(kHelperThreads, 1) kda_hopper_sum_gates(SENNIT_PARAMS(GateSumParams) p) {
  auto& warp_sums = shared_memory<float[kHelperThreads / 32]>();
  const int thread = threadIdx.x, head = blockIdx.x;
  float sum = 0.0f;
#pragma unroll 8
  for (int64_t i = 0; i < p.rows; ++i) sum += p.gate_sums[(i * p.heads + head) * kHelperThreads + thread];
  for_marked_chunks(p.marked, head, 0, 1,
                    [&](int64_t record) { sum += p.marked.partials[record * kHelperThreads + thread]; });
  if (p.d_dt_bias.data && thread < kHeadSize)
    store_float(p.d_dt_bias.data, head * kHeadSize + thread, p.d_dt_bias.dtype, sum);
  for (int mask = 1; mask < 32; mask *= 2) sum += shuffle_xor(sum, mask);
  if (lane_index() == 0) warp_sums[thread / 32] = sum;
  sync_block();
  if (p.d_a_log.data && thread == 0) {
    store_float(p.d_a_log.data, head, p.d_a_log.dtype, warp_sums[4] + warp_sums[5] + warp_sums[6] + warp_sums[7]);
  }
}

}  // namespace sennit::delta_rule::hopper
