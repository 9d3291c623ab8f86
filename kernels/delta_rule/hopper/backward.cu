// KDA's backward in one pass. A block walks one head of one segment from its last chunk to its first. Each of its eight
// warps owns 16 channels, and keeps those rows of Z, the fp32 gradient of the [K, V] state, in its accumulators:
//   dV = T^T (P^T dO + Ws Z)      dP = dO E^T      dA = -dV E^T      Z <- Z * decay + Qs^T dO - Ks^T dV
// With channels as rows, Q, K and W are register operands just as they are computed, and sums over tokens stay inside
// four lanes. S, E, P and T come from the forward's records; the decay and Q, K and W are computed again.
#include "delta_rule/hopper/backward_steps.cuh"

namespace sennit::delta_rule::hopper {

// Three threads share the issuing of copies. Each waits for its own stores before it loads over their tiles.
constexpr int kInputThread = 0, kScanThread = 128, kRecordThread = 64;

template <bool Gradients>
SENNIT_DEVICE void start_walk(BackwardShared& shared, const Loader& loader) {
  if (threadIdx.x == 0) {
    for (Mbarrier& barrier : shared.inputs_loaded) mbarrier_init(barrier, 1);
    mbarrier_init(shared.scan_loaded, 1);
    mbarrier_init(shared.errors_loaded, 1);
    mbarrier_init(shared.state_loaded, 1);
    fence_async_proxy();
    loader.inputs(0);
    loader.scan(0);
    if (Gradients) loader.errors(0), loader.state(0);
  }
  sync_block();
  if (loader.walk.segment.length % kChunk == 0) return;

  // The last chunk ends early, and what follows it in memory may be anything.
  const int tokens = loader.walk.segment.length % kChunk;
  mbarrier_wait(shared.inputs_loaded[0], 0);
  mbarrier_wait(shared.scan_loaded, 0);
  Tile* const tiles[] = {shared.q, shared.k, shared.g, &shared.d_o};
  for (Tile* tile : tiles) clear_rows(*tile, tokens, kChunk, threadIdx.x, kBackwardThreads);
  sync_block();
}

// The decay of a chunk, as the forward found it. `fraction` is that of the state that leaves the chunk on entry, and
// that of the state that enters on return. Between the two, the recorded states differ by 2^shift.
SENNIT_DEVICE bool find_decay(Decay& decay, int (&shift)[2], float (&fraction)[2], const BackwardShared& shared,
                              const ScanInputs& in, const Walk& walk, const ChannelGate& gate, int step, int warp) {
  const int chunk = walk.chunks() - 1 - step;
  load_gate(decay.log, shared.g[step % 2], in, walk, chunk, warp);
  gate.activate(decay.log, in, walk.tokens_in(chunk));
  float entering[2], leaving[2];
  for (int r = 0; r < 2; ++r) entering[r] = leaving[r] = shared.scalars[step % 2].fraction[16 * warp + row_of(2 * r)];
  const bool steep = decay.accumulate(leaving);
  for (int r = 0; r < 2; ++r) {
    // Near a half, this pass may round the other way than the forward did, and the record decides.
    float difference = leaving[r] - fraction[r];
    shift[r] = decay.start[4][r] + take_whole(difference);
    fraction[r] = entering[r];
  }
  return steep;
}

// Without `Gradients` this is the summary of a piece: only the gradient of the state that enters it.
template <bool Gradients>
SENNIT_DEVICE void walk_backward(const ScanBackwardParams& p) {
  BackwardShared& shared = fixed_shared_memory<BackwardShared>();
  const Walk walk{p.segments[blockIdx.x / p.inputs.heads], int(blockIdx.x % p.inputs.heads)};
  if (walk.segment.pieces == 0 || (!Gradients && walk.first())) return;
  const Loader loader{shared, p, walk};
  start_walk<Gradients>(shared, loader);

  int warp = warp_index();
  const ChannelGate gate(p.inputs, walk.head, warp);
  GateSums gate_sums = {};
  Block dS[8];
  StateView<const float> from{};
  if (walk.last()) {
    from = caller_state(p.d_final_state, walk.state(p.inputs), p.inputs);
  } else if (Gradients) {
    from = own_state<const float>(p.boundaries, walk.boundary(p.inputs, 1));
  }
  load_state(dS, from, warp);
  float fraction[2] = {0.0f, 0.0f};
  if (walk.chunks() > 0) {
    for (int r = 0; r < 2; ++r) fraction[r] = loader.record(0).leaving_fraction[16 * warp + row_of(2 * r)];
    scale_state(dS, fast_exp2(fraction[0]), fast_exp2(fraction[1]));
  }

#pragma unroll 1
  for (int step = 0; step < walk.chunks(); ++step) {
    const int chunk = loader.chunk(step), stage = step % 2, tokens = walk.tokens_in(chunk);
    warp = afresh(warp) & 7;
    const int group = warp / 4, row_block = warp % 4;

    // Z, and Z E^T while the gates are activated.
    Fragment Z[8];
    Block sum[4];
    pack_all(Z, dS);
#pragma unroll
    for (int i = 0; i < 8; ++i) store(shared.d_state[group], row_block, i, Z[i]);
    if constexpr (Gradients) {
      mbarrier_wait(shared.errors_loaded, stage);
      begin_products(Z);
      product<kAssign>(sum, Z, over_columns(shared.errors));
      wgmma_commit();
    }
    mbarrier_wait(shared.inputs_loaded[stage], step / 2 % 2);
    Decay decay;
    int shift[2];
    const bool steep = find_decay(decay, shift, fraction, shared, p.inputs, walk, gate, step, warp);
    if (thread_index() == kInputThread) {
      store_wait<0>();
      loader.inputs(step + 1);
    }
    if (thread_index() == kRecordThread) loader.prefetch_scan(step + 1);
    sync_warp();
    if constexpr (Gradients) end_products(sum);

    ChannelTerms terms;
    uint32_t leave[4][2];
    if (steep) {
      write_leaving<true>(terms.W, leave, shared, decay, shift, stage, warp);
    } else {
      write_leaving<false>(terms.W, leave, shared, decay, shift, stage, warp);
    }
    fence_async_proxy();
    if constexpr (Gradients) {
      pack_all(terms.dWs, sum);
#pragma unroll
      for (int i = 0; i < 4; ++i) scale_rows(terms.dWs[i], terms.dWs[i], leave[i]);
      pin(terms.dWs);
      Fragment S[8];
      mbarrier_wait(shared.state_loaded, stage);
#pragma unroll
      for (int i = 0; i < 8; ++i) load_right(S[i], shared.state[group], row_block, i);
      row_products(terms.state_term, Z, S);
      for (int r = 0; r < 2; ++r) terms.state_term[r] *= power(shift[r]);
    }
    mbarrier_wait(shared.scan_loaded, stage);
    sync_block();

    // dV. It takes the place of Ws once both warpgroups have read that.
    Fragment X[4];
    Block from_state[4];
    start_value_gradient(sum, X, shared, group);
    sync_block();
    if constexpr (Gradients) {
#pragma unroll
      for (int i = 0; i < 4; ++i) park(shared, decay.log[i], i, warp);
      begin_products();
      product<kAssign, 8>(from_state, over_columns(shared.state[group]), over_columns(shared.d_o));
    }
    wgmma_commit();
    end_products<1>(sum);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Fragment packed;
      pack(packed, sum[i]);
      store_transposed(shared.d_v, i, warp, packed);
    }
    fence_async_proxy();
    sync_block();

    Fragment Q[4], K[4];
    if constexpr (Gradients) {
      begin_products();
      product<kAssign, 8>(sum, over_columns(group ? shared.d_v : shared.d_o), over_columns(shared.errors));
      wgmma_commit();
      end_products<1>(from_state);
      pack_all(terms.dQ, from_state);
      begin_products(terms.dQ);
      product<kAssign, 8>(from_state, over_columns(shared.state[group]), over_columns(shared.d_v));
      wgmma_commit();
      end_products<1>(sum);
      write_square(shared, sum, group, row_block);
      end_products(from_state);
      pack_all(terms.dK, from_state);
      pin(terms.dK);
      sync_block();
      if (thread_index() == kRecordThread) loader.errors(step + 1), loader.prefetch_state(step + 1);
      store_chunk(p.dv, p.inputs, walk, chunk, shared.d_v, thread_index() ^ kScanThread, kBackwardThreads);
      if (thread_index() == kScanThread) store_commit();
      sync_warp();
      if (steep) {
        channel_gradients<true>(Q, K, decay, terms, shared, p.inputs.scale, stage, warp);
      } else {
        channel_gradients<false>(Q, K, decay, terms, shared, p.inputs.scale, stage, warp);
      }
    } else if (steep) {
      round_rows<true>(Q, K, shared, decay, p.inputs.scale, stage, warp);
    } else {
      round_rows<false>(Q, K, shared, decay, p.inputs.scale, stage, warp);
    }

    // The state's update runs while the gradients are finished.
    start_state_update(dS, Q, K, shared, decay, steep, shift);
    if constexpr (Gradients) {
      const int token = kBackwardThreads - 1 - thread_index();
      RawFloat beta{};
      if (token < tokens) {
        const int64_t index = walk.offset(p.inputs.beta, chunk) + token * p.inputs.beta.strides[1];
        beta = fetch_float(p.inputs.beta.data, index, p.inputs.beta.dtype);
      }
      Block g[4];
      load_gate(g, shared.g[stage], p.inputs, walk, chunk, warp);
      gate.differentiate(decay.log, g, p.inputs, tokens, gate_sums);
      write_gate_gradient(shared.g[stage], decay.log, p, walk, chunk, warp);
      end_products(dS);
      if (thread_index() == kScanThread) store_wait<0>();
      fence_async_proxy();
      sync_block();
      if (thread_index() == kScanThread) loader.scan(step + 1);
      if (token < tokens)
        write_beta_gradient(shared, p, walk.row(p.inputs, chunk) + token * p.inputs.heads, token, beta);
      sync_warp();
      const TokenScalars& scalars = shared.scalars[stage].tokens;
      project_gradient(group ? shared.k[stage] : shared.q[stage], shared.d_unit[group],
                       group ? scalars.k_norm : scalars.q_norm, p.inputs.normalize, row_block);
      fence_async_proxy();
      sync_block();
      if (thread_index() == kRecordThread) loader.state(step + 1);
      store_chunk(p.dq, p.inputs, walk, chunk, shared.q[stage], thread_index(), kBackwardThreads);
      store_chunk(p.dk, p.inputs, walk, chunk, shared.k[stage], thread_index(), kBackwardThreads);
      if (p.inputs.gate.dtype != kFloat32)
        store_chunk(p.dg, p.inputs, walk, chunk, shared.g[stage], thread_index(), kBackwardThreads);
      if (thread_index() == kInputThread) store_commit();
      if (tokens < kChunk) sync_block();  // every thread stored a part of the tiles that are loaded next
    } else {
      end_products(dS);
      sync_block();
      if (thread_index() == kScanThread) loader.scan(step + 1);
    }
    sync_warp();
  }

  // A segment starts with no fraction, so dS is the true gradient.
  if constexpr (Gradients) {
    store_state(caller_state(walk.first() ? p.d_initial_state : nullptr, walk.state(p.inputs), p.inputs), warp, dS);
    float* sums = p.gate_sums + int64_t(blockIdx.x) * 2 * kHeadSize + 16 * warp;
    for (int r = 0; r < 2; ++r) {
      const float dt_bias = row_sum(gate_sums.dt_bias[r]), a_log = row_sum(gate_sums.a_log[r]);
      if (lane_index() % 4 == 0) sums[row_of(2 * r)] = dt_bias, sums[kHeadSize + row_of(2 * r)] = a_log;
    }
    if (thread_index() == kInputThread) store_wait<0>();
  } else {
    store_state(own_state(p.boundaries, walk.boundary(p.inputs, 0)), warp, dS);
  }
}

SENNIT_KERNEL(kBackwardThreads, 1) kda_hopper_backward(SENNIT_PARAMS(ScanBackwardParams) p) { walk_backward<true>(p); }

SENNIT_KERNEL(kBackwardThreads, 1) kda_hopper_backward_summary(SENNIT_PARAMS(ScanBackwardParams) p) {
  walk_backward<false>(p);
}

}  // namespace sennit::delta_rule::hopper
