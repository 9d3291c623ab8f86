// One chunk of a scan, for a warp that owns 16 values. Every matrix is held transposed, with values as rows. So each
// result is the next product's register operand, and no warp waits for another.
#pragma once

#include "delta_rule/hopper/gdn/scan_copies.cuh"

namespace sennit::delta_rule::hopper::gdn {

// Stores the warp's rows of one or two panels, which are contiguous in each.
template <int Blocks>
SENNIT_DEVICE void save_rows(PanelImage* to, ScanShared& shared, const Fragment (&x)[Blocks], int warp) {
  constexpr int kBytes = sizeof(Panel) / 4;
  Tile& outgoing = shared.outgoing[warp / 4];
  store_wait<0>();
  sync_warp();
#pragma unroll
  for (int i = 0; i < Blocks; ++i) store(outgoing, warp % 4, i, x[i]);
  fence_async_proxy();
  sync_warp();
  if (elect_lane()) {
#pragma unroll
    for (int i = 0; i < Blocks / 4; ++i)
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

SENNIT_DEVICE void write_result(Stage& stage, const Block (&out)[4], int warp) {
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    Fragment packed;
    pack(packed, out[c]);
    store_transposed(stage.x, c, warp, packed);
  }
}

// E = T (V - Ks S)      o = Qs S + P E      S <- S * decay + Ws^T E
// `rounded` is the entering state in bf16, and S has already decayed. Returns E.
template <class Kind>
SENNIT_DEVICE void step_forward(Fragment (&E)[4], Block (&S)[8], Fragment (&rounded)[8], Stage& stage,
                                const ScanFactors& factors, int warp) {
  constexpr bool kOutputs = !Kind::kSummary;
  Block sum[4], o[4];
  begin_products(rounded, S);
  product<kAssign>(sum, rounded, over_columns(stage.k));
  wgmma_commit();
  if constexpr (kOutputs) {
    product<kAssign>(o, rounded, over_columns(stage.q));
    wgmma_commit();
  }
  Fragment rest[4] = {};
  if (!Kind::transition()) {
#pragma unroll
    for (int c = 0; c < 4; ++c) load_transposed(rest[c], stage.x, c, warp);
  }
  end_products<kOutputs>(sum);
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    const auto weights = load_columns(factors.k_read, c);
    Block difference;
#pragma unroll
    for (int e = 0; e < 8; ++e) difference[e] = fmaf(-weights.at[own_column(e)], sum[c][e], element(rest[c], e));
    pack(rest[c], difference);
  }

  Block errors[4];
  begin_products(rest);
  product<kAssign>(errors, rest, over_columns(stage.inverse));
  wgmma_commit();
  if constexpr (kOutputs) {
    end_products<1>(o);
#pragma unroll
    for (int c = 0; c < 4; ++c) weigh_tokens(o[c], o[c], factors.q_read, c);
    pin(o);
  }
  end_products(errors);

  Fragment written[4];
  pack_all(E, errors);
  if constexpr (kOutputs) {
    begin_products(E, o);
    product<kAdd>(o, E, over_columns(stage.scores));
    wgmma_commit();
  }
#pragma unroll
  for (int c = 0; c < 4; ++c) pack_weighted(written[c], errors[c], factors.write, c);
  begin_products(written, S);
  product<kAdd>(S, written, over_rows(stage.k));
  wgmma_commit();
  if constexpr (kOutputs) {
    end_products<1>(o);
    write_result(stage, o, warp);
  }
  end_products(S);
}

// dV = T^T (P^T dO + Ws Z)      Z <- Z * decay + Qs^T dO - Ks^T dV
// Z and `rounded` come as in the forward.
template <class Kind>
SENNIT_DEVICE void step_backward(Block (&Z)[8], Fragment (&rounded)[8], Stage& stage, const ScanFactors& factors,
                                 int warp) {
  Block sum[4];
  begin_products(rounded, Z);
  product<kAssign>(sum, rounded, over_columns(stage.k));
  wgmma_commit();
  Fragment d_o[4], read[4];
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    Block wide;
    load_transposed(d_o[c], stage.x, c, warp);
    unpack(wide, d_o[c]);
    pack_weighted(read[c], wide, factors.q_read, c);
  }
  pin(read);
  end_products(sum);
#pragma unroll
  for (int c = 0; c < 4; ++c) weigh_tokens(sum[c], sum[c], factors.write, c);
  begin_products(sum, d_o);
  product<kAdd>(sum, d_o, over_rows(stage.scores));
  wgmma_commit();
  end_products(sum);

  Fragment dE[4], recalled[4];
  Block dV[4];
  pack_all(dE, sum);
  begin_products(dE, read, Z);
  product<kAssign>(dV, dE, over_rows(stage.inverse));
  wgmma_commit();
  product<kAdd>(Z, read, over_rows(stage.q));
  wgmma_commit();
  end_products<1>(dV);
#pragma unroll
  for (int c = 0; c < 4; ++c) pack_weighted(recalled[c], dV[c], factors.k_read, c);
  begin_products(recalled);
  product<kSubtract>(Z, recalled, over_rows(stage.k));
  wgmma_commit();
  if (!Kind::kSummary) write_result(stage, dV, warp);
  end_products(Z);
}

}  // namespace sennit::delta_rule::hopper::gdn
