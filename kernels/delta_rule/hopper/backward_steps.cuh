// The steps of the backward's loop that are not the channels' gradients.
#pragma once

#include "delta_rule/hopper/backward_channels.cuh"
#include "delta_rule/hopper/gate.cuh"
#include "delta_rule/hopper/state.cuh"
#include "tiles/product.cuh"

namespace sennit::delta_rule::hopper {

// The last chunk may end early, and what follows it in memory may be anything.
SENNIT_DEVICE void clear_last_chunk(BackwardShared& shared) {
  const int tokens = shared.walk.segment.length % kChunk;
  if (tokens == 0) return;
  mbarrier_wait(shared.inputs_loaded[0], 0);
  mbarrier_wait(shared.scan_loaded, 0);
  Tile* const tiles[] = {shared.q, shared.k, shared.g, &shared.d_o};
  for (Tile* tile : tiles) clear_rows(*tile, tokens, kChunk, thread_index(), 256);
  sync_workers();
}

// The decay of a chunk, as the forward found it. `fraction` is that of the state that leaves the chunk on entry, and
// that of the state that enters on return. Between the two, the recorded states differ by 2^shift.
SENNIT_DEVICE bool find_decay(Decay& decay, int (&shift)[2], float (&fraction)[2], const BackwardShared& shared,
                              const Recurrence& in, const ChannelGate& gate, int step, int warp) {
  const Walk& walk = shared.walk;
  const int chunk = chunk_at(walk, step);
  load_gate(decay.log, shared.g[step % 2], in, walk, chunk, warp);
  gate.activate(decay.log, in, walk.tokens_in(chunk));
  float entering[2], leaving[2];
  for (int r = 0; r < 2; ++r) entering[r] = leaving[r] = shared.scalars[step % 2].fraction[16 * warp + row_of(2 * r)];
  const bool steep = decay.accumulate(leaving);
  pin(decay.log);
  for (int r = 0; r < 2; ++r) {
    // Near a half, this pass may round the other way than the forward did, and the record decides.
    float difference = leaving[r] - fraction[r];
    shift[r] = decay.start[4][r] + take_whole(difference);
    fraction[r] = entering[r];
  }
  return steep;
}

// Rounds W, and stores Ws: W decayed to the state that leaves the chunk, which has decayed by 2^shift. The same factors
// turn Z E^T into dWs.
template <bool Steep, bool Gradients>
SENNIT_DEVICE void write_leaving(ChannelTerms& terms, BackwardShared& shared, const Decay& decay, const int (&shift)[2],
                                 int stage, int warp) {
  const Factors<Steep> factors{decay};
  const TokenScalars& scalars = shared.scalars[stage].tokens;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    auto numbers = load_columns(scalars.k_norm, i);
    const auto b = load_columns(scalars.b, i);
    for (int c = 0; c < 4; ++c) numbers.at[c] *= b.at[c];
    Block w, down;
    Fragment Ws;
    load_scaled(w, shared.k[stage], i, warp, numbers);
#pragma unroll
    for (int e = 0; e < 8; ++e) down[e] = factors.down(i, e);
    pack_product(terms.W[i], w, down);
    uint32_t leave[2];
    factors.leave(leave, i, shift);
    scale_rows(Ws, terms.W[i], leave);
    if constexpr (Gradients) scale_rows(terms.dWs[i], terms.dWs[i], leave);
    store_transposed(shared.Ws, i, warp, Ws);
  }
}

// Q and K alone, for a pass that wants only the state's gradient.
template <bool Steep>
SENNIT_DEVICE void round_rows(Fragment (&Q)[4], Fragment (&K)[4], const BackwardShared& shared, const Decay& decay,
                              float scale, int stage, int warp) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const TokenBlock x(shared.q[stage], shared.k[stage], shared.scalars[stage].tokens, scale, i, warp);
    Block up;
#pragma unroll
    for (int e = 0; e < 8; ++e) up[e] = Factors<Steep>{decay}.up(i, e);
    pack_product(Q[i], x.q, up);
    pack_product(K[i], x.k, up);
  }
}

// Starts dV^T = (dO^T P + Z^T Ws^T) T for this warpgroup's 64 values. X holds the bracket until the product ends.
SENNIT_DEVICE void start_value_gradient(Block (&dV)[4], Fragment (&X)[4], const BackwardShared& shared, int group) {
  begin_products();
  product<kAssign, 8>(dV, over_rows(shared.d_state[0].panels[group]), over_columns(shared.Ws));
  product<kAdd, 4>(dV, over_rows(shared.d_o.panels[group]), over_rows(shared.squares[0]));
  wgmma_commit();
  end_products(dV);
  pack_all(X, dV);
  begin_products(X);
  product<kAssign>(dV, X, over_rows(shared.squares[1]));
  wgmma_commit();
}

// Stores the warp's rows of dP = dO E^T (group 0) or dA = -dV E^T (group 1), below the diagonal, and dP's diagonal.
SENNIT_DEVICE void write_square(BackwardShared& shared, const Block (&square)[4], int group, int row_block) {
  const uint32_t signs = group ? kSigns : 0, lower = lower_mask(0, 0);
  const bool odd = row_of(0) % 2;
  float own[2];
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    // Blocks above the diagonal are never read.
    const uint32_t masks[4] = {j < row_block ? ~0u : lower, ~0u, j < row_block ? ~0u : 0, j < row_block ? ~0u : lower};
    Fragment packed;
    pack(packed, square[j]);
#pragma unroll
    for (int p = 0; p < 4; ++p) packed[p] = (packed[p] ^ signs) & masks[p];
    store(shared.squares[group], row_block, j, packed);
    if (j == 0 || j == row_block)
      own[0] = odd ? square[j][1] : square[j][0], own[1] = odd ? square[j][7] : square[j][6];
  }
  if (group == 0 && row_of(0) / 2 == lane_index() % 4) {
    float* slots = shared.own + 16 * row_block + column_slot(row_of(0));
    slots[0] = own[0], slots[column_slot(8)] = own[1];
  }
}

// Starts dS <- Z 2^shift + Qs dO - Ks dV. Q and K become Qs and Ks, and must live until the products end.
SENNIT_DEVICE void start_state_update(Block (&dS)[8], Fragment (&Q)[4], Fragment (&K)[4], const BackwardShared& shared,
                                      const Decay& decay, bool steep, const int (&shift)[2]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t enter[2] = {power_pair(decay.row_anchor(steep, i, 0)), power_pair(decay.row_anchor(steep, i, 1))};
    scale_rows(Q[i], Q[i], enter);
    scale_rows(K[i], K[i], enter);
  }
  scale_state(dS, power(shift[0]), power(shift[1]));
  begin_products(dS, Q, K);
  product<kAdd>(dS, Q, over_rows(shared.d_o));
  product<kSubtract>(dS, K, over_rows(shared.d_v));
  wgmma_commit();
}

// Puts dg in place of a bf16 g, or straight into global memory for an fp32 one.
SENNIT_DEVICE void write_gate_gradient(Tile& tile, const Block (&dg)[4], const ScanBackwardParams& p, const Walk& walk,
                                       int chunk, int warp) {
  if (p.inputs.g.dtype == kFloat32) {
    const int pitch = p.inputs.value_heads * kHeadSize, left = walk.tokens_in(chunk) - column_of(0);
    float* first = reinterpret_cast<float*>(p.dg.data) + walk.row(p.inputs, chunk) * kHeadSize;
    first += column_of(0) * pitch + 16 * warp + row_of(0);
    for_chunk([&](int i, int e) {
      if (token_offset(i, e) < left) first[token_offset(i, e) * pitch + 8 * own_row(e)] = dg[i][e];
    });
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    Fragment packed;
    pack(packed, dg[i]);
    store_transposed(tile, i, warp, packed);
  }
}

}  // namespace sennit::delta_rule::hopper
