// A scan's two warpgroups that find out, each for every other chunk. A warp owns the rows of 16 reading tokens.
#pragma once

#include "ssd/hopper/scan_shared.cuh"

namespace sennit::ssd::hopper {

// Commits scores = reader writer^T, and then recalled = reader S^T. The shared memory's bandwidth is scarce, so the
// reader is loaded once for both, unless it is too wide for the registers. Those belong to the second product.
template <int Slices>
SENNIT_DEVICE void start_reading(Block (&scores)[4], Block (&recalled)[4], Fragment (&reader)[4 * Slices],
                                 const ScanStage<Slices>& stage, const Panel* state, int warp) {
  constexpr bool kInRegisters = Slices <= 2;
  if (kInRegisters) {
#pragma unroll
    for (int i = 0; i < 4 * Slices; ++i) load(reader[i], stage.reader, warp, i);
    pin(reader);
  }
  begin_products();
  const auto start = [&](Block(&sum)[4], const Panel& other) {
    if constexpr (kInRegisters) product<kAssign>(sum, reader, over_columns(other));
    if constexpr (!kInRegisters) product<kAssign, 4 * Slices>(sum, over_columns(stage.reader), over_columns(other));
    wgmma_commit();
  };
  start(scores, stage.writer[0]), start(recalled, state[0]);
}

// Rounds a block of M. What lies past the diagonal may be infinite, so its bits are cleared.
template <bool Reverse>
SENNIT_DEVICE void weigh(Fragment& weighted, const Block& scores, const Block& weights, bool on_diagonal,
                         uint32_t mask) {
  Block block;
#pragma unroll
  for (int e = 0; e < 8; ++e) block[e] = scores[e] * weights[e];
  pack(weighted, block);
  if (on_diagonal) weighted[0] &= mask, weighted[3] &= mask, weighted[Reverse ? 1 : 2] = 0;
}

template <bool Reverse, int Slices>
SENNIT_DEVICE void find_output(ScanStage<Slices>& stage, const ScanFactors& factors, const Panel* state,
                               Mbarrier& taken, uint32_t mask, int rows) {
  Block scores[4], out[4];
  Fragment reader[4 * Slices], weighted[4], x[4];
  float reads[2], row_levels[2], row_steps[2];
  load_row_values(row_levels, factors.level, rows);
  if (Reverse) load_row_values(row_steps, factors.step, rows);
  load_row_values(reads, factors.read, rows);
  start_reading(scores, out, reader, stage, state, rows);
  end_products<1>(scores);
#pragma unroll
  for (int c = 0; c < 4; ++c) {
#pragma unroll
    for (int i = 0; i < 4; ++i) weighted[c][i] = 0;
    if (Reverse ? c < rows : c > rows) continue;
    const auto levels = load_columns(factors.level, c), steps = load_columns(factors.step, c);
    Block weights;  // L * d
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const float step = Reverse ? row_steps[own_row(e)] : steps.at[own_column(e)];
      weights[e] = fast_exp2(row_levels[own_row(e)] - levels.at[own_column(e)]) * step;
    }
    weigh<Reverse>(weighted[c], scores[c], weights, c == rows, mask);
  }
  pin(weighted);
  end_products(out), warp_arrive(taken);
#pragma unroll
  for (int c = 0; c < 4; ++c) load(x[c], stage.x, rows, c);
#pragma unroll
  for (int i = 0; i < 32; ++i) out[i / 8][i % 8] *= reads[own_row(i)];
  Vector<float, 4> skips[4];
#pragma unroll
  for (int c = 0; c < 4; ++c) skips[c] = load_columns(factors.skip, c);

  begin_products(out, weighted);
  product<kAdd>(out, weighted, over_rows(stage.x));
  wgmma_commit();
  Block inputs[4];
#pragma unroll
  for (int c = 0; c < 4; ++c) unpack(inputs[c], x[c]);
  pin(inputs);
  end_products(out);
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    inputs[i / 8][i % 8] = fmaf(inputs[i / 8][i % 8], skips[i / 8].at[own_column(i % 8)], out[i / 8][i % 8]);
  }
  store_rows(stage.reader[0], rows, inputs);
}

template <bool Reverse, int Slices>
SENNIT_DEVICE void run_outputs(ScanShared<Slices>& shared, int side, int warp) {
  const uint32_t mask = Reverse ? ~lower_mask(0, 0) : lower_mask(0, 1);
  int parity = 0;
#pragma unroll 1
  for (uint32_t turn = side;; turn += 2) {
    const int index = turn % ScanShared<Slices>::kStages;
    wait_for_stage(shared, turn);
    const int task = shuffle(shared.factors[index].leg.task, 0);
    if (task == kStop) return;
    if (task == kScan) {
      mbarrier_wait(shared.offered[side], parity);
      parity ^= 1;
      find_output<Reverse>(shared.stages[index], shared.factors[index], shared.states[side], shared.taken[side], mask,
                           warp);
    }
    warp_publish(shared.done[index]);
  }
}

}  // namespace sennit::ssd::hopper
