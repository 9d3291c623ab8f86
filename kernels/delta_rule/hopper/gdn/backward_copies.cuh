// The backward's copies. Each chunk comes into the L2 cache a turn before there is room for it.
#pragma once

#include "delta_rule/hopper/gdn/backward_shared.cuh"
#include "delta_rule/hopper/gdn/scan_inputs.cuh"
#include "primitives/atomic.cuh"

namespace sennit::delta_rule::hopper::gdn {

SENNIT_DEVICE const ChunkHistory* history_of(const GdnScanParams& p, const BackwardTurn& turn) {
  return static_cast<const ChunkHistory*>(p.history) + turn.shared.walk.record(p.inputs, turn.chunk());
}

SENNIT_DEVICE void load_history(const GdnScanParams& p, const BackwardTurn& turn) {
  if (elect_lane()) {
    Mbarrier& barrier = turn.barriers().history;
    mbarrier_arrive_expecting(barrier, sizeof(ChunkHistory));
    bulk_load(shared_address(turn.shared.state), history_of(p, turn), sizeof(ChunkHistory), barrier);
  }
  sync_warp();
}

// What is loaded next: dO, S and E of this turn, and q and k of the one after.
SENNIT_DEVICE void prefetch_turn(const GdnScanParams& p, const BackwardTurn& turn, uint32_t turns) {
  if (elect_lane()) {
    Place at = turn.place();
    bulk_prefetch(history_of(p, turn), sizeof(ChunkHistory));
    prefetch_tile(p.x, at);
    at.token -= kChunk, at.head /= p.inputs.group;
    if (turn.count + 1 < turns) prefetch_tile(p.q, at), prefetch_tile(p.k, at);
  }
  sync_warp();
}

// One warp stores the dV of the turn before, and loads this turn's dO, S and E as soon as they have room.
SENNIT_DEVICE void exchange_values(const GdnScanParams& p, const BackwardTurn& turn, uint32_t turns) {
  const BackwardTurn earlier{turn.shared, turn.count - 1};
  if (turn.count > 0) {
    earlier.wait(&BackwardBarriers::solved);
    store_result(p, earlier, turn.shared.d_v);
    earlier.wait(&BackwardBarriers::multiplied), earlier.wait(&BackwardBarriers::d_keys);
    store_wait<0>();
  }
  if (turn.count < turns) load_history(p, turn), load_values(p, turn);
  if (turn.count + 1 < turns) prefetch_turn(p, {turn.shared, turn.count + 1}, turns);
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
SENNIT_DEVICE void send_key_gradients(const GdnBackwardParams& p, const BackwardTurn& turn, bool adds) {
  const Recurrence& in = p.scan.inputs;
  const int heads = in.value_heads / p.sharing, tokens = turn.tokens();
  Place at = turn.place();
  at.head /= p.sharing;
  const int64_t first = ((int64_t(at.batch) * in.tokens + at.token) * heads + at.head) * kHeadSize;
#pragma unroll 1
  for (int i = 0; i < 4; ++i) {
    const DenseRows& to = i % 2 ? p.dk : p.dq;
    const Panel& panel = turn.keys().halves[i / 2].panels[i % 2];
    const int channel = i / 2 * 64;
    if (tokens < kChunk) {
      send_first_rows(to.data + first + channel, heads * kHeadSize, panel, tokens, adds);
    } else if (lane_index() == 0) {
      if (adds) tma_add(to.map, channel, at.head, at.token, at.batch, shared_address(&panel));
      if (!adds) tma_store(to.map, channel, at.head, at.token, at.batch, shared_address(&panel));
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

// Another sends dq and dk, and loads q and k in their place. Heads add in order: each waits until the block before its
// own has sent the chunk.
SENNIT_DEVICE void run_key_copies(Shared<kBackward>& shared, const GdnBackwardParams& p, uint32_t turns) {
  const int member = shuffle(shared.walk.head % p.sharing, 0);
#pragma unroll 1
  for (uint32_t count = 0; count < turns + 2; ++count) {
    if (count >= 2) {
      const BackwardTurn finished{shared, count - 2};
      if (member > 0) wait_for_flag(p.chunks_sent + shared.number - 1, count - 1), fence_async_global();
      finished.wait(&Barriers::done);
      send_key_gradients(p, finished, member > 0);
      store_wait<0>();
    }
    if (count < turns) load_keys(p.scan, BackwardTurn{shared, count});
    if (count >= 2 && member < p.sharing - 1) announce(p.chunks_sent + shared.number, count - 1);
  }
}

}  // namespace sennit::delta_rule::hopper::gdn
