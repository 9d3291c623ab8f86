// The gated delta rule's backward in one pass. A block walks one head of one segment from its last chunk to its first.
// Eight workers keep Z, the fp32 gradient of the [V, K] state, and find dV, dq and dk. Four warps find the scores and
// their gradients, and the last four find T, dg and dbeta, and make the copies. S, E and each token's factors come from
// the forward's tape. The loops together outgrow the instruction cache, so the size of their code counts.
#include "delta_rule/hopper/gdn/backward_helpers.cuh"
#include "delta_rule/hopper/gdn/backward_squares.cuh"
#include "delta_rule/hopper/gdn/backward_steps.cuh"
#include "delta_rule/hopper/gdn/scan.cuh"
#include "delta_rule/hopper/marked_shares.cuh"

namespace sennit::delta_rule::hopper::gdn {

SENNIT_DEVICE StateView<const float> start_state(const GdnScanParams& p, const Walk& walk) {
  if (walk.segment.pieces == 1) return transposed(caller_state(p.first_state, walk.state(p.inputs), p.values_first));
  if (walk.last()) return transposed(own_state<const float>(p.slice_states, walk.boundary(p.inputs, 0)));
  return transposed(own_state<const float>(p.boundaries, walk.boundary(p.inputs, 1)));
}

SENNIT_DEVICE void run_workers(Shared<kBackward>& shared, const GdnScanParams& p, int warp) {
  const Walk& walk = shared.walk;
  Block Z[8];
  if (!walk.last()) wait_for_previous_grid();
  load_state(Z, start_state(p, walk), warp);
  warp_arrive(shared.barriers[0].room);
#pragma unroll 1
  for (uint32_t count = 0; count < shared.turns; ++count)
    work_on_chunk(Z, {shared, count}, p.inputs.normalize, afresh(warp) & 7);
  store_state(transposed(caller_state(walk.first() ? p.last_state : nullptr, walk.state(p.inputs), p.values_first)),
              warp, Z);
  wait_for_previous_grid();  // so that this grid's end stands for the chain's too
}

SENNIT_DEVICE void run_backward(Shared<kBackward>& shared, const GdnBackwardParams& p) {
  const int warp = warp_index();
  if (warp < 8) {
    grow_registers<192>();
    run_workers(shared, p.scan, warp);
  } else if (warp < 12) {
    shrink_registers<96>();
    run_squares(shared, p.scan.inputs, warp & 3);
  } else {
    shrink_registers<32>();
    if (warp < 15) {
      run_inverse_and_values(shared, p.scan, warp & 3);
    } else {
      run_keys_and_gates(shared, p);
    }
  }
}

// A block that waits for the one before it must know that it has started, so such blocks draw their numbers.
SENNIT_DEVICE int draw_number(const GdnBackwardParams& p) {
  int& number = fixed_shared_memory<Shared<kBackward>>().number;
  if (threadIdx.x == 0) number = p.sharing > 1 ? atomic_add(p.blocks_started, 1) : blockIdx.x;
  sync_block();
  return number;
}

SENNIT_KERNEL(kScanThreads, 1) gdn_hopper_backward(SENNIT_PARAMS(GdnBackwardParams) p) {
  const int number = draw_number(p), heads = p.scan.inputs.value_heads;
  const Walk walk{backward_segment(p.scan.segments, p.segment_count, p.cuts, number / heads), number % heads};
  if (walk.segment.pieces == 0 || hands_over(p.scan.marks, p.scan.inputs, walk.segment.sequence, walk.head)) {
    if (blockIdx.x == 0) wait_for_previous_grid();
    return;
  }
  run_backward(begin_scan<kBackward>(p.scan, walk), p);
}

// ddt_bias and dA_log of one head, over all of its blocks in a fixed order.
SENNIT_KERNEL(32, 1) gdn_hopper_sum_gates(SENNIT_PARAMS(GdnGateSumParams) p) {
  const int head = blockIdx.x;
  float sums[2] = {};
  for (int64_t row = lane_index(); row < p.rows; row += 32) {
    for (int i = 0; i < 2; ++i) sums[i] += p.gate_sums[2 * (row * gridDim.x + head) + i];
  }
  for_marked_chunks(p.marked, head, lane_index(), 32, [&](int64_t record) {
    for (int i = 0; i < 2; ++i) sums[i] += p.marked.partials[2 * record + i];
  });
  for (float& sum : sums) sum = sum_lanes<1, 32>(sum);
  if (lane_index() != 0) return;
  if (p.d_dt_bias.data) store_float(p.d_dt_bias.data, head, p.d_dt_bias.dtype, sums[0]);
  if (p.d_a_log.data) store_float(p.d_a_log.data, head, p.d_a_log.dtype, sums[1]);
}

}  // namespace sennit::delta_rule::hopper::gdn
