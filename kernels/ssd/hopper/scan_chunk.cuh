// One chunk's arithmetic in the warps that hold a scan's state. Each owns 16 channels, so it computes out transposed: S
// and x are then wgmma's register operands, and no warp waits for another.
#pragma once

#include "ssd/hopper/scan_shared.cuh"
#include "ssd/hopper/state.cuh"

namespace sennit::ssd::hopper {

// A warp's rows of a panel are contiguous, so it stores them by itself.
template <int Blocks>
SENNIT_DEVICE void save_checkpoint(PanelImage* to, Panel* staging, const Fragment (&state)[Blocks], int warp) {
  if (elect_lane()) store_wait<0>();
  sync_warp();
#pragma unroll
  for (int i = 0; i < Blocks; ++i) store(staging[i / 4], warp, i % 4, state[i]);
  fence_async_proxy();
  sync_warp();
  if (elect_lane()) {
#pragma unroll
    for (int i = 0; i < Blocks / 4; ++i) {
      bulk_store(to[i] + warp * sizeof(Panel) / 4, shared_address(staging[i].pieces[16 * warp]), sizeof(Panel) / 4);
    }
    store_commit();
  }
  sync_warp();
}

// sum = S reader^T. `rounded` belongs to the last product until that is waited for.
template <int Slices, int Blocks>
SENNIT_DEVICE void start_reading(Block (&sum)[4], Fragment (&rounded)[Blocks], const State<Slices>& state,
                                 const Panel* reader, PanelImage* checkpoint, Panel* staging, int warp) {
#pragma unroll
  for (int part = 0; part < state.kParts; ++part) {
    const int slice = part * Blocks / 4;
    pack_all(rounded, state.parts[part]);
    if (checkpoint) save_checkpoint(checkpoint + slice, staging + slice, rounded, warp);
    begin_products(rounded);
    if (part == 0) product<kAssign>(sum, rounded, over_columns(reader[slice]));
    if (part > 0) product<kAdd>(sum, rounded, over_columns(reader[slice]));
    wgmma_commit();
    if (state.kParts > 1) end_products(sum);
  }
}

// A value for each of a lane's 16 tokens.
struct TokenFactors {
  Vector<float, 4> blocks[4];

  SENNIT_DEVICE void load(const float* slots) {
#pragma unroll
    for (int c = 0; c < 4; ++c) blocks[c] = load_columns(slots, c);
  }
  SENNIT_DEVICE float at(int c, int e) const { return blocks[c].at[own_column(e)]; }
};

// A chunk's x with channels as rows, and the same weighted for the state.
struct Inputs {
  Fragment x[4], weighted[4];
  TokenFactors write;

  SENNIT_DEVICE void load(const Panel& panel, const ScanFactors& factors, int warp) {
#pragma unroll
    for (int c = 0; c < 4; ++c) load_transposed(x[c], panel, c, warp);
    write.load(factors.write);
  }

  SENNIT_DEVICE void weigh() {
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      Block scaled;
#pragma unroll
      for (int e = 0; e < 8; ++e) scaled[e] = element(x[c], e) * write.at(c, e);
      pack(weighted[c], scaled);
    }
  }
};

// S += (write * x)^T writer
template <int Slices>
SENNIT_DEVICE void write_state(State<Slices>& state, const Inputs& inputs, const Panel* writer) {
#pragma unroll
  for (int part = 0; part < state.kParts; ++part) {
    product<kAdd>(state.parts[part], inputs.weighted, over_rows(writer[2 * part]));
  }
  wgmma_commit();
}

template <int Slices>
SENNIT_DEVICE void summarize_chunk(State<Slices>& state, const ScanStage<Slices>& stage, const ScanFactors& factors,
                                   float decay, int warp) {
  Inputs inputs;
  inputs.load(stage.x, factors, warp);
  inputs.weigh();
  state.scale(decay);
  begin_products(inputs.weighted, state.parts[0], state.parts[state.kParts - 1]);
  write_state(state, inputs, stage.writer);
  end_products(state.parts[0], state.parts[state.kParts - 1]);
}

// Products take most of the shared memory's bandwidth, so all that the chunk needs from there is loaded before the
// first, and out is finished under the last. The widest state leaves no registers for that.
template <int Slices>
SENNIT_DEVICE void scan_chunk(State<Slices>& state, ScanShared<Slices>& shared, uint32_t turn, float decay,
                              const float (&skips)[2], PanelImage* checkpoint, int warp) {
  constexpr bool kOverlapped = State<Slices>::kParts == 1;
  const int index = turn % shared.kStages;
  ScanStage<Slices>& stage = shared.stages[index];
  Inputs inputs;
  TokenFactors read;
  Block recalled[4], out[4];
  Fragment rounded[state.kBlocks];
  const auto add_recalled = [&] {
#pragma unroll
    for (int i = 0; i < 32; ++i)
      out[i / 8][i % 8] = fmaf(recalled[i / 8][i % 8], read.at(i / 8, i % 8), out[i / 8][i % 8]);
  };

  if (kOverlapped) inputs.load(stage.x, shared.factors[index], warp), read.load(shared.factors[index].read);
  start_reading(recalled, rounded, state, stage.reader, checkpoint, shared.checkpoint, warp);
  mbarrier_wait(shared.scored[index], turn / shared.kStages % 2);
  if (!kOverlapped) inputs.load(stage.x, shared.factors[index], warp), read.load(shared.factors[index].read);
  inputs.weigh();
#pragma unroll
  for (int i = 0; i < 32; ++i) out[i / 8][i % 8] = skips[own_row(i)] * element(inputs.x[i / 8], i % 8);
  if (!kOverlapped) add_recalled();
  state.scale(decay);

  begin_products(out, inputs.x, inputs.weighted, state.parts[0], state.parts[state.kParts - 1]);
  product<kAdd>(out, inputs.x, over_columns(stage.scores));
  wgmma_commit();
  write_state(state, inputs, stage.writer);
  end_products<1>(out);
  if (kOverlapped) pin(recalled), add_recalled();
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    Fragment packed;
    pack(packed, out[c]);
    store_transposed(stage.x, c, warp, packed);
  }
  fence_async_proxy();
  end_products(state.parts[0], state.parts[state.kParts - 1]);
}

}  // namespace sennit::ssd::hopper
