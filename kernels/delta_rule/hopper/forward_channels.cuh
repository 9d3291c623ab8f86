// The forward's eight channel warps. Each owns 16 channels: it prepares Q, K and W one chunk ahead, and keeps those
// rows of the fp32 state in its accumulators.
#pragma once

#include "delta_rule/hopper/forward_shared.cuh"
#include "delta_rule/hopper/gate.cuh"
#include "delta_rule/hopper/operands.cuh"
#include "primitives/barrier.cuh"
#include "tiles/product.cuh"

namespace sennit::delta_rule::hopper {

// The token whose norm this lane writes. Warps 0 to 3 take q, and 4 to 7 take k and beta; half of the lanes are idle.
SENNIT_DEVICE int scalar_token(int warp) { return 16 * (warp % 4) + row_of(lane_index() % 2 * 2); }

SENNIT_DEVICE RawFloat fetch_beta(const ScanInputs& in, const Walk& walk, int chunk, int warp) {
  const int token = min(scalar_token(warp), walk.tokens_in(chunk) - 1);
  return fetch_float(in.beta.data, walk.offset(in.beta, chunk) + token * in.beta.strides[1], in.beta.dtype);
}

SENNIT_DEVICE void write_scalars(ForwardShared& shared, const ScanForwardParams& p, const Walk& walk, int chunk,
                                 int warp, RawFloat beta) {
  const int stage = chunk % 2, token = scalar_token(warp), slot = column_slot(token);
  float norm = 1.0f;
  if (p.inputs.normalize) {
    Fragment x[8];
    float squares[2];
    load_rows(x, warp < 4 ? shared.q[stage] : shared.k[stage], warp % 4);
    row_products(squares, x, x);
    norm = inverse_norm(lane_index() % 2 ? squares[1] : squares[0]);
  }
  if (lane_index() & 2) return;
  const bool inside = token < walk.tokens_in(chunk);
  const float b = inside ? activate_beta(beta.value(p.inputs.beta.dtype), p.inputs.beta_ceiling).value : 0.0f;
  const auto write = [&](TokenScalars& scalars) {
    (warp < 4 ? scalars.q_norm : scalars.k_norm)[slot] = norm;
    if (warp >= 4) scalars.b[slot] = b;
  };
  write(shared.scalars[stage]);
  if (p.records) write(record_of(p, walk, chunk)->scalars.tokens);
  if (p.beta_active && warp >= 4 && inside)
    p.beta_active[walk.row(p.inputs, chunk) + int64_t(token) * p.inputs.heads] = b;
}

// The four lanes of a row know the same factors, so lane i of them writes those of block row i.
template <bool Steep>
SENNIT_DEVICE void write_factors(FactorTables& tables, const Factors<Steep>& factors, int warp) {
  const int i = lane_index() % 4;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int slot = column_slot(16 * warp + row_of(2 * r));
    int anchor = factors.row_anchor(0, r);
#pragma unroll
    for (int other = 1; other < 4; ++other) anchor = i == other ? factors.row_anchor(other, r) : anchor;
    reinterpret_cast<uint16_t*>(tables.enter[i])[slot] = power_pair(anchor);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t factor = Steep && i == j ? 0 : power_pair(anchor - factors.column_anchor(j, r));
      if (j <= i) reinterpret_cast<uint16_t*>(tables.between[FactorTables::pair(i, j)])[slot] = factor;
    }
  }
}

SENNIT_DEVICE void write_steep_scores(SteepScores& scores, const TokenBlock& x, const Block& log, int block) {
#pragma unroll 1
  for (int level = 0; level < kLevels; ++level) {
    Block up, down;
    Fragment packed, W;
    level_factors(up, down, log, level);
    pack_product(packed, x.w, down);
    transpose(W, packed);
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      Fragment rows;
      Block sum;
      pack_product(packed, which ? x.k : x.q, up);
      transpose(rows, packed);
      fill(sum, 0.0f);
      multiply(sum, rows, W);
      pack(packed, sum);
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        if (level_of(i + i / 2) == level) scores[which][block][i][lane_index()] = packed[i + i / 2];
      }
    }
  }
}

// Overwrites the warp's channels of q, k and g with Q, K and W. Ws is W decayed to the chunk's end.
template <bool Steep>
SENNIT_DEVICE void write_operands(ForwardShared& shared, Fragment (&Ws)[4], const Decay& decay, float scale, int stage,
                                  int warp) {
  const Factors<Steep> factors{decay};
  write_factors(shared.factors[stage], factors, warp);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const TokenBlock x(shared.q[stage], shared.k[stage], shared.scalars[stage], scale, i, warp);
    Block up, down;
#pragma unroll
    for (int e = 0; e < 8; ++e) up[e] = factors.up(i, e), down[e] = factors.down(i, e);
    Fragment packed;
    pack_product(packed, x.q, up);
    store_transposed(shared.q[stage], i, warp, packed);
    pack_product(packed, x.k, up);
    store_transposed(shared.k[stage], i, warp, packed);
    pack_product(packed, x.w, down);
    store_transposed(shared.g[stage], i, warp, packed);
    uint32_t leave[2];
    factors.leave(leave, i, decay.start[4]);
    scale_rows(Ws[i], packed, leave);
    if constexpr (Steep) write_steep_scores(shared.steep_scores[warp], x, decay.log[i], i);
  }
}

SENNIT_DEVICE void write_fraction(float* channels, const float (&fraction)[2], int warp) {
  const int r = lane_index() % 4;
  if (r < 2) channels[16 * warp + row_of(2 * r)] = r ? fraction[1] : fraction[0];
}

// What the state's update needs of a prepared chunk.
struct Prepared {
  Fragment Ws[4];
  float decay[2];
};

// `fraction` and `beta` belong to this chunk on entry, and to the next on return.
SENNIT_DEVICE void prepare(Prepared& out, float (&fraction)[2], RawFloat& beta, ForwardShared& shared,
                           const ScanForwardParams& p, const Walk& walk, const ChannelGate& gate, int chunk, int warp) {
  const int stage = chunk % 2, tokens = walk.tokens_in(chunk);
  if (p.records) write_fraction(record_of(p, walk, chunk)->scalars.fraction, fraction, warp);
  mbarrier_wait(shared.inputs_loaded[stage], chunk / 2 % 2);
  if (tokens < kChunk) {
    clear_rows(shared.q[stage], tokens, kChunk, threadIdx.x, 256);
    clear_rows(shared.k[stage], tokens, kChunk, threadIdx.x, 256);
    sync_named(kChannelBarrier, 256);
  }
  Decay decay;
  load_gate(decay.log, shared.g[stage], p.inputs, walk, chunk, warp);
  gate.activate(decay.log, p.inputs, tokens);
  write_scalars(shared, p, walk, chunk, warp, beta);
  if (warp >= 4 && chunk + 1 < walk.chunks()) beta = fetch_beta(p.inputs, walk, chunk + 1, warp);
  const bool steep = decay.accumulate(fraction);
  sync_named(kChannelBarrier, 256);

  if (lane_index() == 0) shared.steep[stage].at[warp] = steep;
  if (steep) {
    if (chunk > 0) mbarrier_wait(shared.released[1 - stage], (chunk - 1) / 2 % 2);  // steep_scores has one copy
    write_operands<true>(shared, out.Ws, decay, p.inputs.scale, stage, warp);
  } else {
    write_operands<false>(shared, out.Ws, decay, p.inputs.scale, stage, warp);
  }
  warp_publish(shared.prepared[stage]);
  for (int r = 0; r < 2; ++r) out.decay[r] = power(decay.start[4][r]);
}

SENNIT_DEVICE void start_state(Block (&S)[8], const ScanForwardParams& p, const Walk& walk, Job job, int warp) {
  StateView<const float> from{};
  if (walk.first()) {
    from = caller_state(p.initial_state, walk.state(p.inputs), p.inputs);
  } else if (job == Job::kOutputs) {
    from = own_state<const float>(p.boundaries, walk.boundary(p.inputs, -1));
  }
  load_state(S, from, warp);
  if (job != Job::kTransition) return;
#pragma unroll
  for (int i = 0; i < 64; ++i) S[i / 8][i % 8] = i / 8 == warp && row_of(i % 8) == column_of(i % 8) ? 1.0f : 0.0f;
}

SENNIT_DEVICE StateView<float> end_state(const ScanForwardParams& p, const Walk& walk, Job job) {
  if (job == Job::kOutputs) return caller_state(walk.last() ? p.final_state : nullptr, walk.state(p.inputs), p.inputs);
  return own_state(job == Job::kOffset ? p.boundaries : p.transitions, walk.boundary(p.inputs, 0));
}

SENNIT_DEVICE void store_intermediate_state(const ScanForwardParams& p, const Walk& walk, int chunk, int warp,
                                            const Block (&S)[8], const float (&fraction)[2]) {
  if (walk.segment.first_chunk + chunk >= p.intermediate_chunks) return;
  const auto to = caller_state(p.intermediate_states, walk.record(p.inputs, chunk), p.inputs);
  const float unit[2] = {fast_exp2(fraction[0]), fast_exp2(fraction[1])};
#pragma unroll
  for (int i = 0; i < 64; ++i) to.at(warp, i / 8, i % 8) = pack_bf16(S[i / 8][i % 8] * unit[own_row(i)], 0.0f);
}

// The true state is 2^fraction times S. Carrying the fraction of G from chunk to chunk leaves only whole powers of two
// to apply to S.
SENNIT_DEVICE void run_channels(ForwardShared& shared, const ScanForwardParams& p, const Walk& walk, Job job,
                                int warp) {
  const ChannelGate gate(p.inputs, walk.head, warp);
  Block S[8];
  start_state(S, p, walk, job, warp);
  float fraction[2] = {0.0f, 0.0f};
  Prepared earlier = {};
  const int chunks = walk.chunks();
  RawFloat beta = chunks > 0 ? fetch_beta(p.inputs, walk, 0, warp) : RawFloat{};
#pragma unroll 1
  for (int chunk = 0; chunk <= chunks; ++chunk) {
    warp = afresh(warp) & 7;
    const float entering[2] = {fraction[0], fraction[1]};
    Prepared current;
    if (chunk < chunks) prepare(current, fraction, beta, shared, p, walk, gate, chunk, warp);
    if (chunk > 0) {
      scale_state(S, earlier.decay[0], earlier.decay[1]);
      mbarrier_wait(shared.errors_ready, (chunk - 1) % 2);
      begin_products(S, earlier.Ws);
      product<kAdd>(S, earlier.Ws, over_rows(shared.values[(chunk - 1) % 2]));
      wgmma_commit();
      end_products(S);
    }
    if (chunk == chunks) break;
    store_rows(shared.state[warp / 4], warp % 4, S);
    warp_publish(shared.state_ready);
    store_intermediate_state(p, walk, chunk, warp, S, entering);
    earlier = current;
  }
  if (p.records && chunks > 0) write_fraction(record_of(p, walk, chunks - 1)->leaving_fraction, fraction, warp);
  scale_state(S, fast_exp2(fraction[0]), fast_exp2(fraction[1]));
  store_state(end_state(p, walk, job), warp, S);
}

}  // namespace sennit::delta_rule::hopper
