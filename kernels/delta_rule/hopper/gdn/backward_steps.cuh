// One chunk of the backward, for a worker. In the scan's step it owns 16 values. Then it owns 16 tokens of dq and dk,
// in its warpgroup's half of the channels:
//   dq = dO S^T + dP W      dk = -dV S^T + E Z^T + (dA + dA^T) W + dP^T Q
// each term with its decay.
#pragma once

#include "delta_rule/hopper/gdn/backward_shared.cuh"
#include "delta_rule/hopper/gdn/scan_steps.cuh"

namespace sennit::delta_rule::hopper::gdn {

// The warp's share of <S, Z>, which the tensor cores find on the diagonal of Z S^T. One lane of each row has a part.
SENNIT_DEVICE float multiply_states(const Fragment (&Z)[8], const Tile& S, int row_block) {
  Block sum = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    Fragment own;
    load_right(own, S, row_block, i);
    multiply(sum, Z[i], own);
  }
  return row_of(0) % 2 ? sum[1] + sum[7] : sum[0] + sum[6];
}

using Rows = Fragment[4];

// Calls visit(x, c, e) for each element.
template <class Visit>
SENNIT_DEVICE void for_each(const Rows& x, Visit visit) {
#pragma unroll
  for (int i = 0; i < 32; ++i) visit(element(x[i / 8], i % 8), i / 8, i % 8);
}

SENNIT_DEVICE void store_along(float* slots, const Blocks& d, const Rows& x, int row_block) {
  float shares[2] = {};
  for_each(x, [&](float own, int c, int e) { shares[own_row(e)] += own * d[c][e]; });
  store_row_sums(slots, row_block, shares);
}

// The L2 norm's backward takes out of d its part along x.
SENNIT_DEVICE void project(Blocks& d, const Rows& x, const float (&along)[2][kChunk], const float* norms,
                           bool normalize, int row_block) {
  float parts[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int at = row_slot(row_block, row);
    const float part = -(along[0][at] + along[1][at]) * norms[at] * norms[at];
    parts[row] = normalize ? part : 0.0f;
  }
  for_each(x, [&](float own, int c, int e) { d[c][e] += own * parts[own_row(e)]; });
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
  turn.wait(&BackwardBarriers::history);
  const float through = multiply_states(rounded, shared.state[half], rows);
  turn.wait(&Barriers::values), turn.wait(&Barriers::scored);
  // Only now are the sums known to be free.
  if (row_of(0) / 2 == lane_index() % 4) sums.through[8 * warp + row_of(0)] = through;
  start_step_backward(Z, recalled, rounded, turn, warp, [&](const Blocks& dV) {
    write_result(shared.d_v, dV, warp);
    warp_publish(turn.barriers().solved);
  });

  // The terms that pass through a state.
  Rows own_q, own_k;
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
  load_rows(own_q, q, rows);
  for_each(own_q, [&](float own, int c, int e) {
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
  load_rows(own_k, k, rows);
  for_each(own_k, [&](float own, int c, int e) {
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
  product<kAdd, 4>(dk, over_rows(shared.d_squares[kOfKeys]), over_rows(k));
  wgmma_commit();
  load_rows(own_q, q, rows), load_rows(own_k, k, rows);
  end_products<1>(dq);
  store_along(shared.along[0][half], dq, own_q, rows);
  end_products(dk);
  warp_arrive(BackwardTurn{shared, turn.count + 1}.barriers().room);
  store_along(shared.along[1][half], dk, own_k, rows);
  // Loaded again, or the compiler would keep them unpacked.
  load_rows(own_q, q, rows), load_rows(own_k, k, rows);
  sync_named(kWorkersBarrier, 256);
  project(dq, own_q, shared.along[0], factors.q_norm, normalize, rows);
  project(dk, own_k, shared.along[1], factors.k_norm, normalize, rows);
  store_rows(q, rows, dq), store_rows(k, rows, dk);
  warp_publish(turn.barriers().done);
}

}  // namespace sennit::delta_rule::hopper::gdn
