// What both rules do to prepare a chunk.
#pragma once

#include "delta_rule/chunks/token_pairs.cuh"
#include "delta_rule/portable/chunked/inverse.cuh"
#include "delta_rule/portable/chunked/records.cuh"
#include "delta_rule/recurrence/inputs.cuh"
#include "delta_rule/recurrence/marks.cuh"

namespace sennit::delta_rule::portable {

// Loads 16 rows of q or k, and finds the norm's factor for the lane's two, which also go to `slots`.
SENNIT_DEVICE void load_with_norms(Fragment (&x)[8], float (&norms)[2], float* slots, const Tile& tile,
                                   const Recurrence& in, int block) {
  load_rows(x, tile, block);
  row_products(norms, x, x);
  for (float& norm : norms) norm = in.normalize ? inverse_norm(norm) : 1.0f;
  const int row = lane_index() % 4;
  if (row < 2) slots[row_slot(block, row)] = row ? norms[1] : norms[0];
}

// One warp finds b for a chunk, which is 0 past the sequence's end, and records it.
SENNIT_DEVICE void activate_steps(float (&b)[2], TokenFactors& to, const TokenPair& beta, const Recurrence& in,
                                  const Span& chunk) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = 2 * lane_index() + i;
    Activation step = {};
    if (token < tokens_in(chunk)) step = activate_beta(beta.raw[i].value(in.beta.dtype), in.beta_ceiling);
    b[i] = to.b[column_slot(token)] = step.value;
    to.beta_slope[column_slot(token)] = step.slope;
  }
}

// The same warp then gives b to the caller, and marks the head if it must.
SENNIT_DEVICE void report_steps(const float (&b)[2], const ChunkedPrepareParams& p, const Span& chunk, int head) {
  const Recurrence& in = p.inputs;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = chunk.start + 2 * lane_index() + i;
    if (p.beta_active && token < chunk.end)
      p.beta_active[dense_index(in, chunk.batch, token, in.value_heads, head)] = b[i];
  }
  if (needs_mark(p.marks, fmaxf(b[0], b[1]))) mark(p.marks, in, chunk.sequence, head);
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
