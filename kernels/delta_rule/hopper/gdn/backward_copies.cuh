// The backward's copies.
#pragma once

#include "delta_rule/hopper/gdn/backward_shared.cuh"
#include "delta_rule/hopper/gdn/scan_inputs.cuh"
#include "primitives/atomic.cuh"

namespace sennit::delta_rule::hopper::gdn {

// S and E lie in shared memory as they do on the tape.
constexpr int kMatrixBytes = sizeof(ChunkHistory::state) + sizeof(ChunkHistory::errors);

SENNIT_DEVICE void load_history(const GdnScanParams& p, const BackwardTurn& turn) {
  if (elect_lane()) {
    mbarrier_arrive_expecting(turn.barriers().history, kMatrixBytes);
    bulk_load(shared_address(turn.shared.state), &turn.history(p), kMatrixBytes, turn.barriers().history);
  }
  sync_warp();
}

// One warp stores the dV of the turn before, and loads this turn's dO, S and E as soon as they have room.
SENNIT_DEVICE void exchange_values(const GdnScanParams& p, const BackwardTurn& turn) {
  const BackwardTurn earlier{turn.shared, turn.count - 1};
  if (turn.count > 0) {
    earlier.wait(&BackwardBarriers::solved);
    store_result(p, earlier, turn.shared.d_v);
    earlier.wait(&BackwardBarriers::multiplied);
    store_wait<0>();
  }
  if (turn.count < turn.shared.turns) load_values(p, turn), load_history(p, turn);
}

// Adds a panel's first rows to a tensor's, or stores them.
SENNIT_DEVICE void send_first_rows(uint16_t* first, int pitch, const Panel& panel, int rows, bool adds) {
  const int piece = lane_index() % 8;
#pragma unroll 1
  for (int row = lane_index() / 8; row < rows; row += 4) {
    auto& to = reinterpret_cast<Vector<uint32_t, 4>*>(first + int64_t(row) * pitch)[piece];
    auto own = panel.pieces[row][(piece ^ row) & 7];
    if (adds) {
      const auto before = to;
#pragma unroll
      for (int p = 0; p < 4; ++p) own.at[p] = fma_bf16(before.at[p], kOnes, own.at[p]);
    }
    to = own;
  }
}

// The first of the heads that share rows of dq and dk stores them, and the others add theirs.
SENNIT_DEVICE void send_key_gradients(const GdnBackwardParams& p, const BackwardTurn& turn, int head, bool adds) {
  const Recurrence& in = p.scan.inputs;
  const Place at = turn.place();
  if (const int tokens = shuffle(turn.tokens(), 0); tokens < kChunk) {
    const int heads = in.value_heads / p.sharing;
    const int64_t first = ((int64_t(at.batch) * in.tokens + at.token) * heads + head) * kHeadSize;
#pragma unroll 1
    for (int i = 0; i < 4; ++i) {
      send_first_rows((i % 2 ? p.dk : p.dq).data + first + i / 2 * 64, heads * kHeadSize,
                      turn.keys().halves[i / 2].panels[i % 2], tokens, adds);
    }
  } else if (elect_lane()) {
#pragma unroll 1
    for (int i = 0; i < 4; ++i) {
      const TensorMap& map = i % 2 ? p.dk.map : p.dq.map;
      const uint32_t panel = shared_address(&turn.keys()) + i * sizeof(Panel);
      if (adds) tma_add(map, i / 2 * 64, head, at.token, at.batch, panel);
      if (!adds) tma_store(map, i / 2 * 64, head, at.token, at.batch, panel);
    }
  }
  store_commit();
  sync_warp();
}

// Tells the next block that this one has sent so many chunks.
SENNIT_DEVICE void announce(int* flag, int chunks) {
  store_finish(), fence_async_global();
  sync_warp();
  if (lane_index() == 0) raise_flag(flag, chunks);
  sync_warp();
}

}  // namespace sennit::delta_rule::hopper::gdn
