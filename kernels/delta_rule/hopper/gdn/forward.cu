// The gated delta rule's forward: the outputs, and for a backward each chunk's S and E.
#include "delta_rule/hopper/gdn/scan.cuh"

namespace sennit::delta_rule::hopper::gdn {

SENNIT_DEVICE void store_intermediate_state(const GdnScanParams& p, const Walk& walk, int chunk, int warp,
                                            const Fragment (&S)[8]) {
  if (!p.intermediate_states || walk.segment.first_chunk + chunk >= p.intermediate_chunks) return;
  transposed(caller_state(p.intermediate_states, walk.record(p.inputs, chunk), p.values_first))
      .for_pairs(warp, [&](uint16_t& first, uint16_t& second, int i, int pair) {
        first = S[i][pair], second = S[i][pair] >> 16;
      });
}

SENNIT_DEVICE void scan_forward(ScanShared& shared, const GdnScanParams& p, uint32_t turns, int warp) {
  const Walk& walk = shared.walk;
  Block S[8];
  load_state(S, start_state(p, walk, kForward), warp);
#pragma unroll 1
  for (uint32_t count = 0; count < turns; ++count) {
    const Turn turn{shared, count};
    const auto history = [&] { return static_cast<ChunkHistory*>(p.saved) + walk.record(p.inputs, count); };
    if (p.saved || p.intermediate_states) {
      Fragment rounded[8];
      pack_all(rounded, S);
      if (p.saved) save_rows(history()->state[warp / 4], shared, rounded, warp);
      store_intermediate_state(p, walk, count, warp, rounded);
    }
    turn.wait(&StageBarriers::ready);
    step_forward(S, turn, warp, [&](const Fragment(&E)[4]) {
      if (p.saved) save_rows(history()->errors + warp / 4, shared, E, warp);
    });
    warp_publish(turn.barriers().done);
  }
  store_state(end_state(p, walk, kForward), warp, S);
  store_wait<0>();
}

// H is a scan from zero, and M one from the identity with V = 0.
SENNIT_DEVICE void summarize(ScanShared& shared, const GdnScanParams& p, uint32_t turns, int warp) {
  Block H[8] = {}, M[8];
#pragma unroll
  for (int i = 0; i < 64; ++i) M[i / 8][i % 8] = i / 8 == warp && row_of(i % 8) == column_of(i % 8) ? 1.0f : 0.0f;
#pragma unroll 1
  for (uint32_t count = 0; count < turns; ++count) {
    const Turn turn{shared, count};
    wait_for_chunk(turn);
    step_summary<true>(H, turn, warp);
    step_summary<false>(M, turn, warp);
    warp_arrive(turn.barriers().done);
  }
  const int64_t boundary = shared.walk.boundary(p.inputs, 0);
  store_state(transposed(own_state(p.boundaries, boundary)), warp, H);
  store_state(transposed(own_state(p.transitions, boundary)), warp, M);
}

SENNIT_KERNEL(kScanThreads, 1) gdn_hopper_forward(SENNIT_PARAMS(GdnScanParams) p) {
  ScanShared& shared = fixed_shared_memory<ScanShared>();
  if (!begin_scan(shared, p, kForward)) return;
  if (shuffle(int(shared.stores), 0)) {
    run_scan<kForward>(shared, p, [&](uint32_t turns, int warp) { scan_forward(shared, p, turns, warp); });
  } else {
    run_scan<kSummary>(shared, p, [&](uint32_t turns, int warp) { summarize(shared, p, turns, warp); });
  }
}

}  // namespace sennit::delta_rule::hopper::gdn
