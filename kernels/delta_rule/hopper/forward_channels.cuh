// The forward's eight channel warps. Each owns 16 channels: it prepares Q, K and W one chunk ahead, and keeps those
// rows of the fp32 state in its accumulators.
#pragma once

#include "delta_rule/hopper/forward_shared.cuh"
#include "delta_rule/hopper/gate.cuh"
#include "delta_rule/hopper/state.cuh"
#include "primitives/grid.cuh"
#include "tiles/product.cuh"

namespace sennit::delta_rule::hopper {

// Overwrites the warp's channels of q, k and g with Q, K and W.
template <bool Steep>
SENNIT_DEVICE void write_operands(ForwardShared& shared, const Decay& decay, float scale, int stage, int warp) {
  const Factors<Steep> factors{decay};
  write_factors(shared.factors[stage], factors, warp);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const TokenBlock x(shared.q[stage], shared.k[stage], shared.scalars[stage], scale, i, warp);
    Block up, down;
#pragma unroll
    for (int e = 0; e < 8; ++e) up[e] = factors.up(i, e), down[e] = factors.down(i, e);
    Fragment packed;
    pack_product(packed, x.q, up);
    store_transposed(shared.q[stage], i, warp, packed);
    pack_product(packed, x.k, up);
    store_transposed(shared.k[stage], i, warp, packed);
    pack_product(packed, x.w, down);
    store_transposed(shared.g[stage], i, warp, packed);
    if constexpr (Steep) write_steep_scores(shared.steep_scores[warp], x, decay.log[i], i);
  }
}

SENNIT_DEVICE void read_fraction(float (&fraction)[2], const ForwardShared& shared, int chunk, int warp) {
  for (int r = 0; r < 2; ++r) fraction[r] = shared.fraction[chunk % 2][16 * warp + row_of(2 * r)];
}

SENNIT_DEVICE void write_fraction(float* channels, const float (&fraction)[2], int warp) {
  const int r = lane_index() % 4;
  if (r < 2) channels[16 * warp + row_of(2 * r)] = r ? fraction[1] : fraction[0];
}

// Returns whether the warp is steep.
SENNIT_DEVICE bool prepare(Decay& decay, Block (&S)[8], ForwardShared& shared, const ScanForwardParams& p,
                           const ChannelGate& gate, Mode mode, int chunk, int warp) {
  const Walk& walk = shared.walk;
  const int stage = chunk % 2;
  mbarrier_wait(shared.inputs_loaded[stage], chunk / 2 % 2);
  load_gate(decay.log, shared.g[stage], p.inputs, walk, chunk, warp);
  gate.activate(decay.log, p.inputs, walk.tokens_in(chunk));
  float fraction[2] = {};
  if (!mode.whole_states) read_fraction(fraction, shared, chunk, warp);
  if (p.records) write_fraction(record_of(p, walk, chunk)->scalars.fraction, fraction, warp);
  const bool steep = decay.accumulate(fraction) || mode.always_steep;
  write_fraction(shared.fraction[1 - stage], fraction, warp);
  if (p.records) write_fraction(record_of(p, walk, chunk)->leaving_fraction, fraction, warp);
  pin(decay.log);

  mbarrier_wait(shared.measured[stage], chunk / 2 % 2);
  if (lane_index() == 0) shared.steep[stage].at[warp] = steep;
  if (steep) {
    if (chunk > 0) mbarrier_wait(shared.released[1 - stage], (chunk - 1) / 2 % 2);  // steep_scores has one copy
    with_state_aside(S, [&] { write_operands<true>(shared, decay, p.inputs.scale, stage, warp); });
  } else {
    write_operands<false>(shared, decay, p.inputs.scale, stage, warp);
  }
  warp_publish(shared.prepared[stage]);
  return steep;
}

// S <- S * decay + Ws^T E, where S is already scaled.
SENNIT_DEVICE void update_state(Block (&S)[8], Fragment (&Ws)[4], ForwardShared& shared, int chunk) {
  mbarrier_wait(shared.errors_ready, chunk % 2);
  begin_products(S, Ws);
  product<kAdd>(S, Ws, over_rows(shared.values[chunk % 2]));
  wgmma_commit();
  end_products(S);
}

// Ws is W decayed to the chunk's end. It is read back only now, when the last chunk's no longer needs the registers.
SENNIT_DEVICE void load_leaving(Fragment (&Ws)[4], ForwardShared& shared, const Decay& decay, bool steep, int stage,
                                int warp) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    uint32_t leave[2];
    for (int r = 0; r < 2; ++r) leave[r] = power_pair(decay.start[4][r] - decay.column_anchor(steep, i, r));
    load_transposed(Ws[i], shared.g[stage], i, warp);
    scale_rows(Ws[i], Ws[i], leave);
  }
  warp_arrive(shared.released[stage]);
}

SENNIT_DEVICE StateView<const float> start_state(const ScanForwardParams& p, const Walk& walk) {
  if (walk.first()) return caller_state(p.initial_state, walk.state(p.inputs), p.values_first);
  wait_for_previous_grid();
  return own_state<const float>(p.boundaries, walk.boundary(p.inputs, -1));
}

SENNIT_DEVICE StateView<float> end_state(const ScanForwardParams& p, const Walk& walk) {
  if (p.pass == kFirstPass) return own_state(p.boundaries, walk.boundary(p.inputs, 0));
  return caller_state(walk.last() ? p.final_state : nullptr, walk.state(p.inputs), p.values_first);
}

// Turns S into the true state that enters the chunk.
SENNIT_DEVICE void apply_fraction(Block (&S)[8], const ForwardShared& shared, int chunk, int warp) {
  float fraction[2];
  read_fraction(fraction, shared, chunk, warp);
  scale_state(S, fast_exp2(fraction[0]), fast_exp2(fraction[1]));
}

SENNIT_DEVICE void store_intermediate_state(const ForwardShared& shared, const ScanForwardParams& p, Mode mode,
                                            int chunk, int warp, const Block (&S)[8]) {
  const Walk& walk = shared.walk;
  if (!p.intermediate_states || walk.segment.first_chunk + chunk >= p.intermediate_chunks) return;
  const auto to = caller_state(p.intermediate_states, walk.record(p.inputs, chunk), p.values_first);
  float fraction[2] = {};
  if (!mode.whole_states) read_fraction(fraction, shared, chunk, warp);
  sync_warp();  // before another lane writes the fraction that is two chunks on
  const float unit[2] = {fast_exp2(fraction[0]), fast_exp2(fraction[1])};
  to.for_pairs(warp, [&](uint16_t& first, uint16_t& second, int i, int pair) {
    const uint32_t both = pack_bf16(S[i][2 * pair] * unit[pair % 2], S[i][2 * pair + 1] * unit[pair % 2]);
    first = both, second = both >> 16;
  });
}

// Carrying the fraction of G from chunk to chunk leaves only whole powers of two
// to apply to S.
SENNIT_DEVICE void run_channels(ForwardShared& shared, const ScanForwardParams& p, Mode mode, int warp) {
  const Walk& walk = shared.walk;
  const ChannelGate gate(p.inputs, walk.head, warp, kHeadSize);
  Block S[8];
  load_state(S, start_state(p, walk), warp);
  write_fraction(shared.fraction[0], {0.0f, 0.0f}, warp);
  sync_warp();
  Fragment Ws[4] = {};
  const int chunks = walk.chunks();
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk) {
    warp = afresh(warp) & 7;
    Decay decay;
    const bool steep = prepare(decay, S, shared, p, gate, mode, chunk, warp);
    if (chunk > 0) update_state(S, Ws, shared, chunk - 1);
    if (mode.whole_states && chunk > 0) apply_fraction(S, shared, chunk, warp);
    load_leaving(Ws, shared, decay, steep, chunk % 2, warp);
    if (chunk > 0) mbarrier_wait(shared.state_read, (chunk - 1) % 2);
    store_rows(shared.state[warp / 4], warp % 4, S);
    warp_publish(shared.state_ready);
    store_intermediate_state(shared, p, mode, chunk, warp, S);
    scale_state(S, power(decay.start[4][0]), power(decay.start[4][1]));
  }
  if (chunks > 0) update_state(S, Ws, shared, chunks - 1);
  sync_warp();
  apply_fraction(S, shared, chunks, warp);
  store_state(end_state(p, walk), warp, S);
  wait_for_previous_grid();  // so that this grid's end stands for that one's too
}

}  // namespace sennit::delta_rule::hopper
