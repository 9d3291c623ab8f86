// The steps of portable/chunked/scan_steps.cuh, with the state's products on wgmma. Those with T and P are triangular
// and small, and stay on mma.sync.
#pragma once

#include "delta_rule/hopper/slabs/params.cuh"
#include "delta_rule/portable/chunked/scan_steps.cuh"
#include "tiles/product.cuh"
#include "tiles/transfer.cuh"

namespace sennit::delta_rule::portable {

template <int Panels>
struct SlabStage {
  Tile keys[Panels];  // 64 channels of q and then of k, so that one product can read both
  Panel source;       // and then the result
  Squares squares;    // these two lie as they do in GdnOperands
  RowFactors rows;

  // 0 is q, and 1 is k.
  SENNIT_DEVICE Operand<kSumMajor, 128> over_channels(int of, int panel) const {
    return {shared_address(&keys[panel].panels[of])};
  }
  SENNIT_DEVICE Operand<kOuterMajor, 128> over_tokens(int of) const { return {shared_address(&keys[0].panels[of])}; }
};

// Saves a warp's strip of one chunk after another, through its own blocks of shared memory.
template <int Blocks>
struct StripSaver {
  StoredBlock (&outgoing)[Blocks + kErrorBlocks];
  SavedStrip to;
  bool relays;  // whether a step ends only when the copies of the one before have landed

  // Once the last copy but `Pending` has left, it stores x from block `first` on.
  template <int Pending, int Count>
  SENNIT_DEVICE void stage(int first, const Fragment (&x)[Count]) const {
    if (!to.keys) return;
    if (relays) store_finish(), fence_async_global();
    store_wait<Pending>();
    sync_warp();
#pragma unroll
    for (int c = 0; c < Count; ++c) store_matrices(outgoing[first + c].straight(), x[c]);
  }

  SENNIT_DEVICE void send(bool errors) const {
    if (!to.keys) return;
    fence_async_proxy();
    sync_warp();
    if (elect_lane()) {
      bulk_store(to.blocks + (errors ? to.keys : 0), shared_address(outgoing + (errors ? Blocks : 0)),
                 (errors ? kErrorBlocks : to.keys) * kBlockBytes);
      store_commit();
    }
    sync_warp();
  }
};

// The state's blocks that are rounded at once. More would not fit beside 256 keys.
template <int Blocks>
using Rounded = Fragment[Blocks < 8 ? Blocks : 8];

// Starts sums = state rows^T for the rows from q or k on, and saves the state. `rounded` belongs to the products.
template <int Sums, int Blocks>
SENNIT_DEVICE void start_reading(Block (&sums)[Sums], Rounded<Blocks>& rounded, const Block (&state)[Blocks],
                                 const SlabStage<Blocks / 4>& stage, int of, const StripSaver<Blocks>& saver) {
  constexpr int kCount = sizeof rounded / sizeof(Fragment);
#pragma unroll
  for (int first = 0; first < Blocks; first += kCount) {
    if (first > 0) end_products(sums);
#pragma unroll
    for (int c = 0; c < kCount; ++c) pack(rounded[c], state[first + c]);
    begin_products(rounded);
    if (first == 0) product<kAssign>(sums, rounded, stage.over_channels(of, first / 4));
    if (first > 0) product<kAdd>(sums, rounded, stage.over_channels(of, first / 4));
    wgmma_commit();
    // A forward has sent E since the last state.
    saver.template stage<Sums == 8>(first, rounded);
  }
  saver.send(false);
}

template <int Blocks>
SENNIT_DEVICE void decay_state(Block (&state)[Blocks], float decay) {
#pragma unroll
  for (int n = 0; n < 8 * Blocks; ++n) state[n / 8][n % 8] *= decay;
}

// E = T (V - Ks S)      o = Qs S + P E      S <- S * decay + Ws^T E
template <int Blocks>
SENNIT_DEVICE void slab_forward(Block (&S)[Blocks], SlabStage<Blocks / 4>& stage, int warp,
                                const StripSaver<Blocks>& saver) {
  Block both[8];
  Block(&o)[4] = reinterpret_cast<Block(&)[4]>(both[0]);
  Rounded<Blocks> rounded;
  Fragment rest[4];
  start_reading(both, rounded, S, stage, 0, saver);
  end_products(both);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    Block& recalled = both[4 + i];
    load_transposed(rest[i], stage.source, i, warp), weigh_columns(recalled, stage.rows.k_read, i);
#pragma unroll
    for (int e = 0; e < 8; ++e) recalled[e] = element(rest[i], e) - recalled[e];
    pack(rest[i], recalled);
  }
  Block errors[4] = {};
  Fragment E[4], written[4];
  add_from_earlier(errors, rest, stage.squares.inverse);
  decay_state(S, stage.rows.decay);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    pack(E[i], errors[i]), weigh_columns(errors[i], stage.rows.write, i), pack(written[i], errors[i]);
    weigh_columns(o[i], stage.rows.q_read, i);
  }
  add_from_earlier(o, E, stage.squares.scores);
  begin_products(written, S);
  product<kAdd>(S, written, stage.over_tokens(1));
  wgmma_commit();
  saver.template stage<1>(Blocks, E), saver.send(true);
#pragma unroll
  for (int i = 0; i < 4; ++i) pack(rest[i], o[i]), store_transposed(stage.source, i, warp, rest[i]);
  end_products(S);
}

// dV = T^T (P^T dO + Ws Z)      Z <- Z * decay + Qs^T dO - Ks^T dV
template <int Blocks>
SENNIT_DEVICE void slab_reverse(Block (&Z)[Blocks], SlabStage<Blocks / 4>& stage, int warp,
                                const StripSaver<Blocks>& saver) {
  Block sums[4], dV[4] = {};
  Rounded<Blocks> rounded;
  Fragment d_o[4], read[4], dE[4], packed[4], recalled[4];
  start_reading(sums, rounded, Z, stage, 1, saver);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    Block wide;
    load_transposed(d_o[i], stage.source, i, warp);
    unpack(wide, d_o[i]), weigh_columns(wide, stage.rows.q_read, i), pack(read[i], wide);
  }
  end_products(sums);
#pragma unroll
  for (int i = 0; i < 4; ++i) weigh_columns(sums[i], stage.rows.write, i);
  add_from_later(sums, d_o, stage.squares.scores);
  decay_state(Z, stage.rows.decay);
  pack_all(dE, sums);
  add_from_later(dV, dE, stage.squares.inverse);
  begin_products(read, Z);
  product<kAdd>(Z, read, stage.over_tokens(0));
  wgmma_commit();
#pragma unroll
  for (int i = 0; i < 4; ++i)
    pack(packed[i], dV[i]), weigh_columns(dV[i], stage.rows.k_read, i), pack(recalled[i], dV[i]);
  begin_products(recalled);
  product<kSubtract>(Z, recalled, stage.over_tokens(1));
  wgmma_commit();
#pragma unroll
  for (int i = 0; i < 4; ++i) store_transposed(stage.source, i, warp, packed[i]);
  end_products(Z);
}

}  // namespace sennit::delta_rule::portable
