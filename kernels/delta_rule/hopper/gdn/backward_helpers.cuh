// The backward's last four warps. Three find T, and the third of those moves the tiles of values. The fourth sends off
// each chunk's gradients, and loads the keys and factors of a later one in their place.
#pragma once

#include "delta_rule/hopper/gdn/backward_copies.cuh"
#include "delta_rule/hopper/gdn/backward_gates.cuh"
#include "delta_rule/hopper/gdn/scan_squares.cuh"

namespace sennit::delta_rule::hopper::gdn {

SENNIT_DEVICE void run_inverse_and_values(Shared<kBackward>& shared, const GdnScanParams& p, int warp) {
#pragma unroll 1
  for (uint32_t count = 0;; ++count) {
    if (warp == 2) exchange_values(p, {shared, count});
    if (count == shared.turns) break;
    find_inverse(BackwardTurn{shared, count}, afresh(warp) & 3);
  }
}

// Heads add up dq and dk in order: each waits until the block before its own has sent the chunk.
SENNIT_DEVICE void run_keys_and_gates(Shared<kBackward>& shared, const GdnBackwardParams& p) {
  const int head = shuffle(shared.walk.head / p.sharing, 0), member = shuffle(shared.walk.head % p.sharing, 0);
  float shares[2] = {};
#pragma unroll 1
  for (uint32_t count = 0; count < shared.turns + 2; ++count) {
    if (count >= 2) {
      const BackwardTurn finished{shared, count - 2};
      if (member > 0) wait_for_flag(p.chunks_sent + shared.number - 1, count - 1), fence_async_global();
      finished.wait(&Barriers::done);
      send_key_gradients(p, finished, head, member > 0);
      write_gate_gradients(shares, p, finished);
      store_wait<0>();
      sync_warp();
    }
    if (count < shared.turns) load_keys(p.scan, BackwardTurn{shared, count});
    if (count >= 2 && member < p.sharing - 1) announce(p.chunks_sent + shared.number, count - 1);
  }
  if (!p.gate_sums) return;
  for (float& share : shares) share = sum_lanes<1, 32>(share);
  if (lane_index() == 0) write_floats(p.gate_sums + 2 * int64_t(shared.number), shares);
}

}  // namespace sennit::delta_rule::hopper::gdn
