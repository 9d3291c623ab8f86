// P = Q W^T and A = K W^T with the decay between their tokens. Warp I of a token group finds block row I.
#pragma once

#include "delta_rule/hopper/forward_shared.cuh"

namespace sennit::delta_rule::hopper {

// Stores in `panel` the blocks of P or of -A that lie left of the diagonal. Returns the block on it, unmasked, and the
// warp's rows of Qs or Ks.
SENNIT_DEVICE void find_scores(Fragment& own, Fragment (&rows)[8], Panel& panel, const ForwardShared& shared, int stage,
                               bool keys, int warp) {
  const FactorTables& factors = shared.factors[stage];
  // Row 3 has four blocks and row 0 only one, so the warp of row 0 first takes one of row 3's.
  const int first = warp == 0 ? -1 : warp / 3;
#pragma unroll 1
  for (int task = first; task <= warp; ++task) {
    const int i = task < 0 ? 3 : warp, j = max(task, 0);
    if (task == first || warp == 0) load_rows(rows, keys ? shared.k[stage] : shared.q[stage], i);
    Block sums[2];  // two, so that a product need not wait for the one before it
    fill(sums[0], 0.0f);
    fill(sums[1], 0.0f);
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      Fragment W;
      load_right(W, shared.g[stage], j, step);
      scale_columns(W, factors.between[FactorTables::pair(i, j)], step);
      multiply(sums[step % 2], rows[step], W);
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) sums[0][e] += sums[1][e];
    if (j == i) add_steep_scores(sums[0], shared.steep_scores, shared.steep[stage], keys, warp);
    pack(own, sums[0]);
    for (int p = 0; p < 4; ++p) own[p] ^= keys ? kSigns : 0;
    if (j < i) store(panel, i, j, own);
  }
#pragma unroll
  for (int step = 0; step < 8; ++step) scale_columns(rows[step], factors.enter[warp], step);
}

}  // namespace sennit::delta_rule::hopper
