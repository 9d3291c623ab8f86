// The gated delta rule's forward: the outputs, and for a backward each chunk's S, E and factors.
//
// A sequence that was cut takes two passes. In the first, its first piece runs from the true state, while those in the
// middle find their summaries. The chain joins them, and in the second pass all other pieces run.
#include "delta_rule/hopper/gdn/scan.cuh"

namespace sennit::delta_rule::hopper::gdn {

// The head's state in a slot of a pool, or null for a negative one.
SENNIT_DEVICE float* in_slot(const GdnScanParams& p, const Walk& walk, int slot) {
  return slot < 0 ? nullptr : p.last_state + slot * p.slot_stride + walk.head * kStateSize;
}

SENNIT_DEVICE const float* in_source(const GdnScanParams& p, const Walk& walk) {
  const slots::Passage& own = p.passages[walk.segment.sequence];
  return in_slot(p, walk, own.resumed ? own.source : slots::kNowhere);
}

// A short prompt's block would spend much of its time waiting for its state. So each brings that of a later block
// into L2.
SENNIT_DEVICE void prefetch_successor(const GdnScanParams& p) {
  if (!p.passages || !p.segments || blockIdx.x + p.ahead >= gridDim.x) return;
  const Walk next = walk_of(p, blockIdx.x + p.ahead);
  if (next.segment.pieces != 1) return;
  const float* state = in_source(p, next);
  if (state) prefetch_line(state + 32 * threadIdx.x), prefetch_line(state + kStateSize / 2 + 32 * threadIdx.x);
}

SENNIT_DEVICE StateView<const float> start_state(const GdnScanParams& p, const Walk& walk) {
  if (walk.first() && p.passages) return {in_source(p, walk), !p.values_first};
  if (walk.first()) return transposed(caller_state(p.first_state, walk.state(p.inputs), p.values_first));
  return transposed(own_state<const float>(p.boundaries, walk.boundary(p.inputs, -1)));
}

SENNIT_DEVICE StateView<float> end_state(const GdnScanParams& p, const Walk& walk) {
  if (p.pass == kFirstPass) return transposed(own_state(p.boundaries, walk.boundary(p.inputs, 0)));
  return transposed(caller_state(walk.last() ? p.last_state : nullptr, walk.state(p.inputs), p.values_first));
}

SENNIT_DEVICE void store_intermediate_state(const GdnScanParams& p, const Walk& walk, int chunk, int warp,
                                            const Fragment (&S)[8]) {
  if (!p.intermediate_states || walk.segment.first_chunk + chunk >= p.intermediate_chunks) return;
  transposed(caller_state(p.intermediate_states, walk.record(p.inputs, chunk), p.values_first))
      .for_pairs(warp, [&](uint16_t& first, uint16_t& second, int i, int pair) {
        first = S[i][pair], second = S[i][pair] >> 16;
      });
}

SENNIT_DEVICE void scan_forward(Shared<kForward>& shared, const GdnScanParams& p, uint32_t turns, int warp) {
  const Walk& walk = shared.walk;
  Block S[8];
  if (!walk.first()) wait_for_previous_grid();
  load_state(S, start_state(p, walk), warp);
  prefetch_successor(p);
#pragma unroll 1
  for (uint32_t count = 0; count < turns; ++count) {
    const Turn<kForward> turn{shared, count};
    if (p.history || p.intermediate_states) {
      Fragment rounded[8];
      pack_all(rounded, S);
      if (p.history) save_rows(turn.history(p).state[warp / 4], shared, rounded, warp);
      store_intermediate_state(p, walk, count, warp, rounded);
    }
    turn.wait(&Barriers::ready);
    step_forward(S, turn, warp, [&](const Fragment(&E)[4]) {
      if (p.history) save_rows(turn.history(p).errors + warp / 4, shared, E, warp);
    });
    warp_publish(turn.barriers().done);
  }
  StateView<float> end = end_state(p, walk);
  if (p.passages && walk.last()) end.data = in_slot(p, walk, p.passages[walk.segment.sequence].last);
  store_state(end, warp, S);
  store_wait<0>();
}

SENNIT_DEVICE void summarize(Shared<kSummary>& shared, const GdnScanParams& p, uint32_t turns, int warp) {
  Summary summary(warp);
#pragma unroll 1
  for (uint32_t count = 0; count < turns; ++count) {
    const SummaryChunk chunk{{shared, count}};
    chunk.wait(&Barriers::ready);
    summary.step(chunk);
    warp_arrive(chunk.barriers().done);
  }
  summary.store(p.transitions, p.boundaries, blockIdx.x, warp);
}

// A dense batch's first launch gets no table, and so need not wait for the kernel that makes it.
SENNIT_DEVICE Walk dense_walk(const Recurrence& in) {
  const unsigned heads = in.value_heads, number = blockIdx.x / heads, pieces = gridDim.x / (in.sequences * heads);
  const int sequence = number / pieces, first_chunk = sequence * ((in.tokens + kChunk - 1) / kChunk);
  const Segment whole = {sequence, sequence, 0, in.tokens, first_chunk, 0, int(pieces), int(sequence * pieces)};
  return {piece_of(whole, number % pieces), int(blockIdx.x % heads)};
}

// Fetches the maps and the first inputs while the block looks for its mark and sets itself up.
SENNIT_DEVICE void prefetch_first_chunk(const GdnScanParams& p, const Walk& walk, int chunk) {
  const Place at = walk.place(chunk), keys = {at.batch, at.token, at.head / p.inputs.group};
  if (elect_lane()) prefetch_tile(p.k, keys), prefetch_tile(p.q, keys), prefetch_tile(p.x, at);
  sync_warp();
}

SENNIT_KERNEL(kScanThreads, 1) gdn_hopper_forward(SENNIT_PARAMS(GdnScanParams) p) {
  // A second pass finds the table finished, and only its state waits for the chain.
  if (p.segments && p.pass != kSecondPass) wait_for_previous_grid();
  release_next_grid();
  const Walk walk = p.segments ? walk_of(p, blockIdx.x) : dense_walk(p.inputs);
  const bool scans = walk.scanned_in(p.pass), middle = p.pass == kFirstPass && !walk.first() && !walk.last();
  if (warp_index() == 1 && (scans || middle) && walk.segment.length > 0)
    prefetch_first_chunk(p, walk, scans ? 0 : walk.chunks() - 1);
  if (shuffle(int(p.pass == kFirstPass && takes_summary(walk, p.marks, p.inputs, p.transitions)), 0)) {
    auto& shared = begin_scan<kSummary>(p, walk);
    run_scan(shared, p, [&](uint32_t turns, int warp) { summarize(shared, p, turns, warp); });
  } else if (shuffle(int(scans), 0)) {
    auto& shared = begin_scan<kForward>(p, walk);
    run_scan(shared, p, [&](uint32_t turns, int warp) { scan_forward(shared, p, turns, warp); });
  }
}

}  // namespace sennit::delta_rule::hopper::gdn
