// The query group's work two chunks ahead: it starts the loads, and finds each token's norms and b.
#pragma once

#include "delta_rule/activations.cuh"
#include "delta_rule/hopper/forward_shared.cuh"
#include "delta_rule/hopper/token_numbers.cuh"

namespace sennit::delta_rule::hopper {

SENNIT_DEVICE void load_values(ForwardShared& shared, const ScanForwardParams& p, int chunk) {
  if (chunk >= shared.walk.chunks()) return;
  mbarrier_arrive_expecting(shared.values_loaded[chunk % 2], sizeof(Tile));
  load_tile(shared.values[chunk % 2], p.v, shared.walk.place(chunk), shared.values_loaded[chunk % 2]);
}

SENNIT_DEVICE void load_stage(ForwardShared& shared, const ScanForwardParams& p, int chunk) {
  if (chunk >= shared.walk.chunks()) return;
  const int stage = chunk % 2;
  load_inputs(shared.q[stage], shared.k[stage], shared.g[stage], p.inputs, p.maps, shared.walk.place(chunk),
              shared.inputs_loaded[stage], 0);
}

// A stage is free only shortly before its next chunk is needed, so the chunk comes as far as the L2 cache early.
SENNIT_DEVICE void prefetch_stage(const ForwardShared& shared, const ScanForwardParams& p, int chunk) {
  if (chunk >= shared.walk.chunks()) return;
  Place at = shared.walk.place(chunk);
  prefetch_tile(p.maps.g, at);
  at.head /= p.inputs.group;
  prefetch_tile(p.maps.k, at);
  prefetch_tile(p.maps.q, at);
}

// The token whose scalars this lane writes. Half of the lanes are spare.
SENNIT_DEVICE int scalar_token(int warp) { return 16 * warp + row_of(lane_index() % 2 * 2); }

SENNIT_DEVICE void fetch_beta(TokenNumber& raw, const Walk& walk, const TokenRows& beta, int chunk, int warp) {
  const int token = scalar_token(warp);
  raw.fetch(TokenNumber::address(beta, walk.offset(beta, chunk) + token * beta.token_stride), beta.dtype,
            token < walk.tokens_in(chunk));
}

// Also zeroes the rows of q and k past the sequence's end.
SENNIT_DEVICE void measure(ForwardShared& shared, const ScanForwardParams& p, const TokenNumber& beta, int chunk,
                           int warp) {
  const Walk& walk = shared.walk;
  const int stage = chunk % 2, tokens = walk.tokens_in(chunk), token = scalar_token(warp), slot = column_slot(token);
  const float b = token < tokens ? activate_beta(beta.value(p.inputs.beta.dtype), p.inputs.beta_ceiling).value : 0.0f;
  TokenScalars& scalars = shared.scalars[stage];
  TokenScalars* recorded = p.records ? &record_of(p, walk, chunk)->scalars.tokens : nullptr;
  const bool writes = lane_index() % 4 < 2;
  mbarrier_wait(shared.inputs_loaded[stage], chunk / 2 % 2);
#pragma unroll 1
  for (int keys = 0; keys < 2; ++keys) {
    Tile& tile = keys ? shared.k[stage] : shared.q[stage];
    clear_own_tail(tile, tokens, warp);
    float norm = 1.0f;
    if (p.inputs.normalize) {
      Fragment x[8];
      float squares[2];
      load_rows(x, tile, warp);
      row_products(squares, x, x);
      norm = inverse_norm(lane_index() % 2 ? squares[1] : squares[0]);
    }
    if (writes) (keys ? scalars.k_norm : scalars.q_norm)[slot] = norm;
    if (writes && recorded) (keys ? recorded->k_norm : recorded->q_norm)[slot] = norm;
  }
  if (writes) scalars.b[slot] = b;
  warp_arrive(shared.measured[stage]);
  if (writes && recorded) recorded->b[slot] = b;
  if (needs_mark(p.marks, b)) mark(p.marks, p.inputs, walk.segment.sequence, walk.head);
  if (writes && p.beta_active && token < tokens)
    p.beta_active[walk.row(p.inputs, chunk) + token * p.inputs.value_heads] = b;
}

}  // namespace sennit::delta_rule::hopper
