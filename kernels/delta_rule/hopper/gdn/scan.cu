// The gated delta rule's two scans. A block walks one head of one segment, 64 tokens at a time. Two warpgroups each
// keep 64 rows of the fp32 [V, K] state, or of its gradient, in their accumulators. Three warps of a third one copy.
#include "delta_rule/hopper/gdn/scan_steps.cuh"
#include "delta_rule/hopper/state.cuh"

namespace sennit::delta_rule::hopper::gdn {

// A StateView takes the accumulators' rows for keys. Here they are values, so each layout passes for the other.
template <class T>
SENNIT_DEVICE StateView<T> transposed(StateView<T> view) {
  return {view.data, !view.values_first};
}

template <class Kind>
SENNIT_DEVICE void start_state(Block (&S)[8], const GdnScanParams& p, const Walk& walk, int warp) {
  StateView<const float> from{};
  if (Kind::starts(walk)) {
    from = caller_state(p.first_state, walk.state(p.inputs), p.values_first);
  } else if (!Kind::kSummary) {
    from = own_state<const float>(p.boundaries, walk.boundary(p.inputs, Kind::kBackward ? 1 : -1));
  }
  load_state(S, transposed(from), warp);
  if (!Kind::transition()) return;
#pragma unroll
  for (int i = 0; i < 64; ++i) S[i / 8][i % 8] = i / 8 == warp && row_of(i % 8) == column_of(i % 8) ? 1.0f : 0.0f;
}

template <class Kind>
SENNIT_DEVICE StateView<float> end_state(const GdnScanParams& p, const Walk& walk) {
  if (Kind::kSummary) return own_state(Kind::transition() ? p.transitions : p.boundaries, walk.boundary(p.inputs, 0));
  return caller_state(Kind::ends(walk) ? p.last_state : nullptr, walk.state(p.inputs), p.values_first);
}

SENNIT_DEVICE void store_intermediate_state(const GdnScanParams& p, const Walk& walk, int chunk, int warp,
                                            const Fragment (&S)[8]) {
  if (!p.intermediate_states || walk.segment.first_chunk + chunk >= p.intermediate_chunks) return;
  transposed(caller_state(p.intermediate_states, walk.record(p.inputs, chunk), p.values_first))
      .for_pairs(warp, [&](uint16_t& first, uint16_t& second, int i, int pair) {
        first = S[i][pair], second = S[i][pair] >> 16;
      });
}

template <class Kind>
SENNIT_DEVICE void run_state(ScanShared& shared, const GdnScanParams& p, int turns, int warp) {
  const Walk& walk = shared.walk;
  const bool saves = !Kind::kSummary && p.saved;
  Block S[8];
  start_state<Kind>(S, p, walk, warp);
#pragma unroll 1
  for (int turn = 0; turn < turns; ++turn) {
    const int index = turn % kStages, parity = turn / kStages % 2;
    const int64_t record = walk.record(p.inputs, Kind::chunk(walk, turn));
    Fragment rounded[8], E[4];
    pack_all(rounded, S);
    if (saves) {
      StateImage& image = Kind::kBackward ? static_cast<StateImage*>(p.saved)[record]
                                          : static_cast<ChunkHistory*>(p.saved)[record].state;
      save_rows(image[warp / 4], shared, rounded, warp);
    }
    if (!Kind::kBackward && !Kind::kSummary) store_intermediate_state(p, walk, turn, warp, rounded);
    mbarrier_wait(shared.ready[index], parity);
    mbarrier_wait(shared.loaded[index], parity);
    // ptxas would wait for any product in flight before this.
    scale_state(S, shared.factors[index].decay, shared.factors[index].decay);
    if constexpr (Kind::kBackward) {
      step_backward<Kind>(S, rounded, shared.stages[index], shared.factors[index], warp);
    } else {
      step_forward<Kind>(E, S, rounded, shared.stages[index], shared.factors[index], warp);
    }
    warp_publish(shared.done[index]);
    if (!Kind::kBackward && saves)
      save_rows(static_cast<ChunkHistory*>(p.saved)[record].errors + warp / 4, shared, E, warp);
  }
  store_state(transposed(end_state<Kind>(p, walk)), warp, S);
  store_wait<0>();
}

template <class Kind>
SENNIT_DEVICE void scan(const GdnScanParams& p) {
  ScanShared& shared = fixed_shared_memory<ScanShared>();
  const Walk walk{p.segments[blockIdx.x / p.inputs.value_heads], int(blockIdx.x % p.inputs.value_heads)};
  // Nothing follows the piece where the scan ends, and the one where it starts has the true state.
  if (walk.segment.pieces == 0 || (Kind::kSummary && Kind::ends(walk)) || (Kind::transition() && walk.first())) return;
  if (threadIdx.x == 0) {
    shared.walk = walk;
    for (int index = 0; index < kStages; ++index) {
      mbarrier_init(shared.loaded[index], 1);
      mbarrier_init(shared.ready[index], 1);
      mbarrier_init(shared.done[index], 8);
    }
    fence_async_proxy();
  }
  sync_block();

  const int warp = warp_index(), turns = shuffle(walk.chunks(), 0);
  if (warp < 8) {
    grow_registers<232>();
    run_state<Kind>(shared, p, turns, warp & 7);
  } else {
    shrink_registers<40>();
    run_copies<Kind>(shared, p, turns, warp - 8);
  }
}

SENNIT_KERNEL(kScanThreads, 1) gdn_hopper_forward(SENNIT_PARAMS(GdnScanParams) p) { scan<Scan<false, false>>(p); }
SENNIT_KERNEL(kScanThreads, 1) gdn_hopper_backward(SENNIT_PARAMS(GdnScanParams) p) { scan<Scan<true, false>>(p); }
SENNIT_KERNEL(kScanThreads, 1) gdn_hopper_summary(SENNIT_PARAMS(GdnScanParams) p) { scan<Scan<false, true>>(p); }
SENNIT_KERNEL(kScanThreads, 1) gdn_hopper_backward_summary(SENNIT_PARAMS(GdnScanParams) p) {
  scan<Scan<true, true>>(p);
}

}  // namespace sennit::delta_rule::hopper::gdn
