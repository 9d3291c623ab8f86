// One chunk of a scan, for a warp that owns 16 values. Every matrix is held transposed, with values as rows. So each
// result is the next product's register operand, and no warp waits for another.
#pragma once

#include "delta_rule/hopper/gdn/scan_shared.cuh"
#include "delta_rule/hopper/state.cuh"

namespace sennit::delta_rule::hopper::gdn {

// Stores the warp's rows of one or two panels, which are contiguous in each.
template <int Count>
SENNIT_DEVICE void save_rows(PanelImage* to, Shared<kForward>& shared, const Fragment (&x)[Count], int warp) {
  constexpr int kBytes = sizeof(Panel) / 4;
  Tile& outgoing = shared.outgoing[warp / 4];
  store_wait<0>();
  sync_warp();
#pragma unroll
  for (int i = 0; i < Count; ++i) store(outgoing, warp % 4, i, x[i]);
  fence_async_proxy();
  sync_warp();
  if (elect_lane()) {
#pragma unroll
    for (int i = 0; i < Count / 4; ++i)
      bulk_store(to[i] + warp % 4 * kBytes, shared_address(outgoing.panels[i].pieces[warp % 4 * 16]), kBytes);
    store_commit();
  }
  sync_warp();
}

SENNIT_DEVICE void weigh_tokens(Block& weighted, const Block& x, const float* factors, int block) {
  const auto weights = load_columns(factors, block);
#pragma unroll
  for (int e = 0; e < 8; ++e) weighted[e] = x[e] * weights.at[own_column(e)];
}

SENNIT_DEVICE void pack_weighted(Fragment& packed, const Block& x, const float* factors, int block) {
  Block weighted;
  weigh_tokens(weighted, x, factors, block);
  pack(packed, weighted);
}

SENNIT_DEVICE void write_result(Tile& to, const Block (&out)[4], int warp) {
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    Fragment packed;
    pack(packed, out[c]);
    store_transposed(to, c, warp, packed);
  }
}

// Block `c` of V - Ks S, from k S.
SENNIT_DEVICE void pack_rest(Fragment& rest, const Fragment& v, const Block& sum, const ChunkFactors& factors, int c) {
  const auto weights = load_columns(factors.k_read, c);
  Block difference;
#pragma unroll
  for (int e = 0; e < 8; ++e) difference[e] = fmaf(-weights.at[own_column(e)], sum[e], element(v, e));
  pack(rest, difference);
}

SENNIT_DEVICE void find_rest(Fragment (&rest)[4], const Block (&sum)[4], const Turn<kForward>& turn, int warp) {
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    Fragment v;
    load_transposed(v, turn.x(), c, warp);
    pack_rest(rest[c], v, sum[c], turn.factors(), c);
  }
}

// Starts S += Ws^T E. `written` belongs to the product until it ends.
SENNIT_DEVICE void start_update(Block (&S)[8], Fragment (&written)[4], const Block (&errors)[4],
                                const Turn<kForward>& turn) {
#pragma unroll
  for (int c = 0; c < 4; ++c) pack_weighted(written[c], errors[c], turn.factors().write, c);
  begin_products(written, S);
  product<kAdd>(S, written, over_tokens(turn.keys().k()));
  wgmma_commit();
}

// Rounds the state at half of the keys. There is no room for all of it beside the sums.
SENNIT_DEVICE void pack_half(Fragment (&rounded)[4], const Block (&S)[8], int half) {
#pragma unroll
  for (int i = 0; i < 4; ++i) pack(rounded[i], S[4 * half + i]);
}

// E = T (V - Ks S)      o = Qs S + P E      S <- S * decay + Ws^T E
// It hands E to `keep`.
template <class Keep>
SENNIT_DEVICE void step_forward(Block (&S)[8], const Turn<kForward>& turn, int warp, Keep keep) {
  Keys& stage = turn.keys();
  Block both[8];
  Blocks &o = with_q(both), &sum = with_k(both);
  Fragment rounded[4];
  pack_half(rounded, S, 0);
  begin_products(rounded);
  product<kAssign>(both, rounded, over_channels(stage.q(0)));
  wgmma_commit();
  end_products(both);
  // Without this wait's branch here, ptxas would round both halves at once, and run out of registers.
  turn.wait(&Barriers::values);
  pack_half(rounded, S, 1);
  begin_products(rounded);
  product<kAdd>(both, rounded, over_channels(stage.q(1)));
  wgmma_commit();
  end_products(both);
  Fragment rest[4];
  find_rest(rest, sum, turn, warp);
  // ptxas would wait for any product in flight before this.
  scale_state(S, turn.factors().decay, turn.factors().decay);

  Block errors[4];
  begin_products(rest, S);
  product<kAssign>(errors, rest, over_columns(turn.squares().inverse));
  wgmma_commit();
#pragma unroll
  for (int c = 0; c < 4; ++c) weigh_tokens(o[c], o[c], turn.factors().q_read, c);
  pin(o);
  end_products(errors);

  Fragment E[4], written[4];
  pack_all(E, errors);
  begin_products(E, o);
  product<kAdd>(o, E, over_columns(turn.squares().scores));
  wgmma_commit();
  keep(E);
  end_products(o);
  start_update(S, written, errors, turn);
  write_result(turn.x(), o, warp);
  end_products(S);
}

// A chunk as Summary::step takes it.
struct SummaryChunk : Turn<kSummary> {
  static constexpr bool kWeighsReads = true;
  SENNIT_DEVICE void wait_for_values() const { wait(&Barriers::keys); }
  SENNIT_DEVICE auto writes(int half) const { return over_channels(keys().k(half)); }
  SENNIT_DEVICE auto reads() const { return over_tokens(keys().k()); }
  SENNIT_DEVICE auto values() const { return over_tokens(keys().q()); }
  SENNIT_DEVICE Panel& inverse() const { return squares().inverse; }
  SENNIT_DEVICE void pack_written(Fragment& to, const Block& x, int c) const {
    pack_weighted(to, x, factors().write, c);
  }
  SENNIT_DEVICE void pack_read(Fragment& to, const Block& x, int c) const { pack_weighted(to, x, factors().k_read, c); }
  SENNIT_DEVICE void decay(Block (&M)[8]) const { scale_state(M, factors().decay, factors().decay); }
};

// dV = T^T (P^T dO + Ws Z)      Z <- Z * decay + Qs^T dO - Ks^T dV
// `rounded` is Z in bf16. It hands dV to `keep`, and leaves the last product in flight, to which `recalled` belongs.
template <Job J, class Keep>
SENNIT_DEVICE void start_step_backward(Block (&Z)[8], Fragment (&recalled)[4], Fragment (&rounded)[8],
                                       const Turn<J>& turn, int warp, Keep keep) {
  Keys& stage = turn.keys();
  const ChunkFactors& factors = turn.factors();
  // ptxas would wait for any product in flight before this.
  scale_state(Z, factors.decay, factors.decay);
  Block sum[4];
  begin_products(rounded, Z);
  product<kAssign>(sum, rounded, over_channels(stage.k()));
  wgmma_commit();
  Fragment d_o[4], read[4];
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    Block wide;
    load_transposed(d_o[c], turn.x(), c, warp);
    unpack(wide, d_o[c]);
    pack_weighted(read[c], wide, factors.q_read, c);
  }
  pin(read);
  end_products(sum);
#pragma unroll
  for (int c = 0; c < 4; ++c) weigh_tokens(sum[c], sum[c], factors.write, c);
  begin_products(sum, d_o);
  product<kAdd>(sum, d_o, over_rows(turn.squares().scores));
  wgmma_commit();
  end_products(sum);

  Fragment dE[4];
  Block dV[4];
  pack_all(dE, sum);
  turn.wait(&Barriers::ready);
  begin_products(dE, read, Z);
  product<kAssign>(dV, dE, over_rows(turn.squares().inverse));
  wgmma_commit();
  product<kAdd>(Z, read, over_tokens(stage.q()));
  wgmma_commit();
  end_products<1>(dV);
  keep(dV);
#pragma unroll
  for (int c = 0; c < 4; ++c) pack_weighted(recalled[c], dV[c], factors.k_read, c);
  begin_products(recalled);
  product<kSubtract>(Z, recalled, over_tokens(stage.k()));
  wgmma_commit();
}

}  // namespace sennit::delta_rule::hopper::gdn
