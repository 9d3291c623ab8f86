// The gated delta rule's backward in one pass. A block walks one head of one segment from its last chunk to its first.
// Eight workers keep Z, the fp32 gradient of the [V, K] state, and find dV, dq and dk. Four warps find the scores and
// their gradients, and the last four find T, serve the gates and make the copies. S and E come from the forward's tape.
#include "delta_rule/hopper/gdn/backward_copies.cuh"
#include "delta_rule/hopper/gdn/backward_gates.cuh"
#include "delta_rule/hopper/gdn/backward_squares.cuh"
#include "delta_rule/hopper/gdn/backward_steps.cuh"
#include "delta_rule/hopper/gdn/scan.cuh"

namespace sennit::delta_rule::hopper::gdn {

// Carries Z through the block's chunks.
template <Job J, class Step>
SENNIT_DEVICE void scan_backward(Shared<J>& shared, const GdnScanParams& p, uint32_t turns, int warp, Step step) {
  Block Z[8];
  load_state(Z, start_state(p, shared.walk, J), warp);
#pragma unroll 1
  for (uint32_t count = 0; count < turns; ++count) step(Z, Turn<J>{shared, count});
  store_state(end_state(p, shared.walk, J), warp, Z);
}

SENNIT_DEVICE void summarize(Shared<kBackwardSummary>& shared, const GdnScanParams& p, uint32_t turns, int warp) {
  scan_backward(shared, p, turns, warp, [&](Block(&Z)[8], const Turn<kBackwardSummary>& turn) {
    Fragment rounded[8], recalled[4];
    pack_all(rounded, Z);
    turn.wait(&Barriers::scored);
    start_step_backward(Z, recalled, rounded, turn, warp, [](const Blocks&) {});
    end_products(Z);
    warp_arrive(turn.barriers().done);
  });
}

SENNIT_DEVICE void run_backward(Shared<kBackward>& shared, const GdnBackwardParams& p) {
  const int warp = warp_index();
  const uint32_t turns = shuffle(shared.walk.chunks(), 0);
  if (warp < 8) {
    grow_registers<192>();
    scan_backward(shared, p.scan, turns, warp, [&](Block(&Z)[8], const BackwardTurn& turn) {
      work_on_chunk(Z, turn, p.scan.inputs.normalize, afresh(warp) & 7);
    });
  } else if (warp < 12) {
    shrink_registers<96>();
    run_squares(shared, p.scan.inputs, turns, warp & 3);
  } else {
    shrink_registers<32>();
    if (warp < 14) {
      run_gate_gradients(shared, p, turns, warp & 1);
    } else if (warp == 14) {
      run_value_copies(shared, p.scan, turns);
    } else {
      run_key_copies(shared, p, turns);
    }
  }
}

// A block that waits for the one before it must know that it has started, so such blocks draw their numbers.
SENNIT_DEVICE int draw_number(const GdnBackwardParams& p) {
  int& number = fixed_shared_memory<Shared<kBackward>>().number;
  if (threadIdx.x == 0) number = p.sharing > 1 ? atomic_add(p.blocks_started, 1) : blockIdx.x;
  sync_block();
  const int drawn = number;
  sync_block();
  return drawn;
}

SENNIT_KERNEL(kScanThreads, 1) gdn_hopper_backward(SENNIT_PARAMS(GdnBackwardParams) p) {
  const Walk walk = walk_of(p.scan, draw_number(p));
  if (idles(p.scan, walk, kBackward)) return;
  if (summarizes(p.scan, walk, kBackward)) {
    auto& shared = begin_scan<kBackwardSummary>(walk);
    run_scan(shared, p.scan, [&](uint32_t turns, int warp) { summarize(shared, p.scan, turns, warp); });
  } else {
    run_backward(begin_scan<kBackward>(walk), p);
  }
}

// ddt_bias and dA_log of one head, over all of its blocks in a fixed order.
SENNIT_KERNEL(32, 1) gdn_hopper_sum_gates(SENNIT_PARAMS(GdnGateSumParams) p) {
  const int head = blockIdx.x;
  float sums[2] = {};
  for (int64_t row = lane_index(); row < p.rows; row += 32) {
    for (int i = 0; i < 2; ++i) sums[i] += p.gate_sums[2 * (row * gridDim.x + head) + i];
  }
  for (float& sum : sums) sum = sum_lanes<1, 32>(sum);
  if (lane_index() != 0) return;
  if (p.d_dt_bias.data) store_float(p.d_dt_bias.data, head, p.d_dt_bias.dtype, sums[0]);
  if (p.d_a_log.data) store_float(p.d_a_log.data, head, p.d_a_log.dtype, sums[1]);
}

}  // namespace sennit::delta_rule::hopper::gdn
