// A scan's ring of stages, and its copying warps. Each owns one stage: it fills it, stores its result, and fills it
// again.
#pragma once

#include "delta_rule/hopper/gdn/records.cuh"

namespace sennit::delta_rule::hopper::gdn {

constexpr int kStages = 3;

struct Stage {
  Tile q, k;
  Tile x;  // and then out
  Panel inverse, scores;
};

struct ScanShared {
  Stage stages[kStages];
  Tile outgoing[2];  // what the scan saves. Each warp has 16 rows to itself.
  ScanFactors factors[kStages];
  Walk walk;
  Mbarrier loaded[kStages];
  Mbarrier ready[kStages];  // the rows past the sequence's end are zeros
  Mbarrier done[kStages];   // out is written, and nothing else is needed any more
};
static_assert(sizeof(ScanShared) <= kScanSharedBytes);

// A summary finds only the state. Forwards its second layer of blocks finds M, which is a scan from I with V = 0.
template <bool Backward, bool Summary>
struct Scan {
  static constexpr bool kBackward = Backward, kSummary = Summary, kQueries = Backward || !Summary;

  static SENNIT_DEVICE bool transition() { return !kQueries && blockIdx.y == 1; }
  static SENNIT_DEVICE bool starts(const Walk& walk) { return Backward ? walk.last() : walk.first(); }
  static SENNIT_DEVICE bool ends(const Walk& walk) { return Backward ? walk.first() : walk.last(); }
  static SENNIT_DEVICE int chunk(const Walk& walk, int turn) { return Backward ? walk.chunks() - 1 - turn : turn; }
};

// Starts every load but that of x.
template <class Kind>
SENNIT_DEVICE void load_operands(ScanShared& shared, const GdnScanParams& p, int chunk, int index) {
  constexpr int kSquareBytes = (Kind::kQueries ? 2 : 1) * sizeof(Panel);
  const ChunkOperands& operands = static_cast<const ChunkOperands*>(p.operands)[shared.walk.record(p.inputs, chunk)];
  Stage& stage = shared.stages[index];
  Mbarrier& loaded = shared.loaded[index];
  const int tiles = 1 + Kind::kQueries + !Kind::transition();
  mbarrier_arrive_expecting(loaded, tiles * sizeof(Tile) + kSquareBytes + sizeof(ScanFactors));
  Place at = shared.walk.place(chunk);
  at.head /= p.inputs.group;
  load_tile(stage.k, p.k, at, loaded);
  if (Kind::kQueries) load_tile(stage.q, p.q, at, loaded);
  bulk_load(shared_address(&stage.inverse), &operands, kSquareBytes, loaded);
  bulk_load(shared_address(&shared.factors[index]), &operands.factors.scan, sizeof(ScanFactors), loaded);
}

template <class Kind>
SENNIT_DEVICE void run_copies(ScanShared& shared, const GdnScanParams& p, int turns, int index) {
  if (index >= min(kStages, turns)) return;
  const Walk& walk = shared.walk;
  Stage& stage = shared.stages[index];
  int parity = 1;
#pragma unroll 1
  for (int turn = index; turn < turns + kStages; turn += kStages, parity ^= 1) {
    const int chunk = Kind::chunk(walk, turn);
    mbarrier_wait(shared.done[index], parity);
    if (turn < turns && elect_lane()) load_operands<Kind>(shared, p, chunk, index);
    if (!Kind::kSummary && turn >= kStages) {
      store_chunk(p.out, p.inputs, walk, Kind::chunk(walk, turn - kStages), stage.x, lane_index(), 32);
      store_commit();
      store_wait<0>();
      sync_warp();
    }
    if (turn >= turns) break;
    if (!Kind::transition() && elect_lane()) load_tile(stage.x, p.x, walk.place(chunk), shared.loaded[index]);
    const int tokens = walk.tokens_in(chunk);
    if (tokens < kChunk) {
      mbarrier_wait(shared.loaded[index], parity ^ 1);
      clear_rows(stage.q, tokens, kChunk, lane_index(), 32);
      clear_rows(stage.k, tokens, kChunk, lane_index(), 32);
      clear_rows(stage.x, tokens, kChunk, lane_index(), 32);
    }
    warp_publish(shared.ready[index]);
  }
}

}  // namespace sennit::delta_rule::hopper::gdn
