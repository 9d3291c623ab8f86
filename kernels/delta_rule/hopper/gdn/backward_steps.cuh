// One chunk of the backward, for a worker. In the scan's step it owns 16 values. Then it owns 16 tokens of dq and dk,
// in its warpgroup's half of the channels:
//   dq = dO S^T + dP W      dk = -dV S^T + E Z^T + (dA + dA^T) W + dP^T Q
// each term with its decay.
#pragma once

#include "delta_rule/hopper/gdn/backward_shared.cuh"
#include "delta_rule/hopper/gdn/scan_steps.cuh"

namespace sennit::delta_rule::hopper::gdn {

// The warp's share of <S, Z>.
SENNIT_DEVICE float multiply_states(const Fragment (&Z)[8], const Tile& S, int row_block) {
  Block sums[2] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    Fragment own;
    load_right(own, S, row_block, i);
    multiply(sums[i % 2], Z[i], own);
  }
  float sum = 0.0f;
#pragma unroll
  for (int e = 0; e < 8; ++e) {
    if (e / 4 == own_row(e) && row_of(e) == column_of(e)) sum += sums[0][e] + sums[1][e];
  }
  return sum_lanes<1, 32>(sum);
}

// Calls visit(x, c, e) for each element of the warp's rows of a panel.
template <class Visit>
SENNIT_DEVICE void for_own_rows(const Panel& panel, int row_block, Visit visit) {
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    Fragment own;
    load(own, panel, row_block, c);
#pragma unroll
    for (int e = 0; e < 8; ++e) visit(element(own, e), c, e);
  }
}

SENNIT_DEVICE void store_along(float* slots, const Blocks& d, const Panel& x, int row_block) {
  float shares[2] = {};
  for_own_rows(x, row_block, [&](float own, int c, int e) { shares[own_row(e)] += own * d[c][e]; });
  store_row_sums(slots, row_block, shares);
}

// The L2 norm's backward takes out of d its part along x. The result replaces x.
SENNIT_DEVICE void project(Panel& x, Blocks& d, const float (&along)[2][kChunk], const float* norms, bool normalize,
                           int row_block) {
  float parts[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int at = row_slot(row_block, row);
    const float part = -(along[0][at] + along[1][at]) * norms[at] * norms[at];
    parts[row] = normalize ? part : 0.0f;
  }
  for_own_rows(x, row_block, [&](float own, int c, int e) { d[c][e] += own * parts[own_row(e)]; });
  store_rows(x, row_block, d);
}

SENNIT_DEVICE void work_on_chunk(Block (&Z)[8], const BackwardTurn& turn, bool normalize, int warp) {
  Shared<kBackward>& shared = turn.shared;
  const ChunkFactors& factors = turn.factors();
  PathSums& sums = turn.among(shared.sums);
  const int half = warp / 4, rows = warp % 4;
  Panel &q = turn.keys().q(half), &k = turn.keys().k(half);

  Fragment rounded[8], recalled[4];
  pack_all(rounded, Z);
#pragma unroll
  for (int i = 0; i < 8; ++i) store(shared.d_state[half], rows, i, rounded[i]);
  turn.wait(&BackwardBarriers::history), turn.wait(&Barriers::scored);
  const float through = multiply_states(rounded, shared.state[half], rows);
  if (lane_index() == 0) sums.through[warp] = through;
  start_step_backward(Z, recalled, rounded, turn, warp, [&](const Blocks& dV) {
    write_result(shared.d_v, dV, warp);
    warp_publish(turn.barriers().solved);
  });

  // The terms that pass through a state.
  Blocks dq, dk, written;
  const auto S = over_rows(shared.state[0].panels[half]);
  product<kAssign, 8>(dq, over_columns(turn.x()), S);
  wgmma_commit();
  end_products<1>(Z);
  turn.wait(&BackwardBarriers::solved);
  begin_products();
  product<kAssign, 8>(dk, over_columns(shared.d_v), S);
  product<kAssign, 4>(written, over_rows(shared.errors[0]), over_rows(shared.d_state[0].panels[half]));
  product<kAdd, 4>(written, over_rows(shared.errors[1]), over_rows(shared.d_state[1].panels[half]));
  wgmma_commit();
  end_products<1>(dq);
  float reads[2], writes[2], entering[2] = {}, by_write[2] = {};
  load_row_values(reads, factors.q_read, rows);
  for_own_rows(q, rows, [&](float own, int c, int e) {
    dq[c][e] *= reads[own_row(e)];
    entering[own_row(e)] += own * dq[c][e];
  });
  turn.wait(turn.barriers().d_squares[kOfQueries]);
  begin_products(dq);
  product<kAdd, 4>(dq, over_rows(shared.d_squares[kOfQueries]), over_rows(k));
  wgmma_commit();
  end_products<1>(dk, written);
  warp_arrive(turn.barriers().multiplied);
  load_row_values(reads, factors.k_read, rows), load_row_values(writes, factors.write, rows);
  for_own_rows(k, rows, [&](float own, int c, int e) {
    dk[c][e] *= -reads[own_row(e)];
    entering[own_row(e)] += own * dk[c][e];
    by_write[own_row(e)] += own * written[c][e];
    dk[c][e] += writes[own_row(e)] * written[c][e];
  });

  store_row_sums(sums.entering[half], rows, entering), store_row_sums(sums.written[half], rows, by_write);
  turn.wait(turn.barriers().d_squares[kOfKeys]);
  begin_products(dk);
  product<kAdd, 4>(dk, over_columns(shared.d_squares[kOfQueries]), over_rows(q));
  product<kAdd, 4>(dk, over_columns(shared.d_squares[kOfKeys]), over_rows(k));
  wgmma_commit();
  end_products<1>(dq);
  store_along(shared.along[0][half], dq, q, rows);
  end_products(dk);
  store_along(shared.along[1][half], dk, k, rows);
  sync_named(kWorkersBarrier, 256);
  project(q, dq, shared.along[0], factors.q_norm, normalize, rows);
  project(k, dk, shared.along[1], factors.k_norm, normalize, rows);
  warp_publish(turn.barriers().done);
}

}  // namespace sennit::delta_rule::hopper::gdn
