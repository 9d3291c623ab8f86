// What both rules do to prepare a chunk.
#pragma once

#include "delta_rule/chunks/token_pairs.cuh"
#include "delta_rule/portable/chunked/inverse.cuh"
#include "delta_rule/portable/chunked/records.cuh"
#include "delta_rule/recurrence/inputs.cuh"
#include "delta_rule/recurrence/marks.cuh"

namespace sennit::delta_rule::portable {

// Turns the sums of squares of the lane's two rows into the norm's factors, which also go to `slots`.
SENNIT_DEVICE void finish_norms(float (&norms)[2], float* slots, const Recurrence& in, int block) {
  for (float& norm : norms) norm = in.normalize ? inverse_norm(norm) : 1.0f;
  const int row = lane_index() % 4;
  if (row < 2) slots[row_slot(block, row)] = row ? norms[1] : norms[0];
}

// One warp finds b for a chunk, which is 0 past the sequence's end.
SENNIT_DEVICE void activate_steps(Activation (&b)[2], const TokenPair& beta, const Recurrence& in, const Span& chunk) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    b[i] = {};
    if (2 * lane_index() + i < tokens_in(chunk))
      b[i] = activate_beta(beta.raw[i].value(in.beta.dtype), in.beta_ceiling);
  }
}

SENNIT_DEVICE void record_steps(TokenFactors& to, const Activation (&b)[2]) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int slot = column_slot(2 * lane_index()) + i;
    to.b[slot] = b[i].value, to.beta_slope[slot] = b[i].slope;
  }
}

// The same warp then gives b to the caller, and marks the head if it must.
SENNIT_DEVICE void report_steps(const Activation (&b)[2], const ChunkedPrepareParams& p, const Span& chunk, int head) {
  const Recurrence& in = p.inputs;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = chunk.start + 2 * lane_index() + i;
    if (p.beta_active && token < chunk.end)
      p.beta_active[dense_index(in, chunk.batch, token, in.value_heads, head)] = b[i].value;
  }
  if (needs_mark(p.marks, fmaxf(b[0].value, b[1].value))) mark(p.marks, in, chunk.sequence, head);
}

// Puts block (i, j) of -A in the panel. One on the diagonal is strictly lower, and its inverse takes its place.
SENNIT_DEVICE void start_inverse(Panel& panel, int i, int j, const Fragment& N) {
  if (j < i) return store_pairs(panel, i, j, N);
  Fragment own;
  invert_block(own, N);
  store_pairs(panel, i, i, own);
}

// Once the panel has all ten blocks, a warp finds block row i of T.
SENNIT_DEVICE void finish_inverse(Triangle& inverse, const Panel& panel, int i) {
  Fragment T[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) load(T[j], panel, i, i);
  if (i == 1) substitute<1>(T, panel);
  if (i == 2) substitute<2>(T, panel);
  if (i == 3) substitute<3>(T, panel);
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if (j <= i) store(inverse.at(i, j), T[j]);
  }
}

}  // namespace sennit::delta_rule::portable
