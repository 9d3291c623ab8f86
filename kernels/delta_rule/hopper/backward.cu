// KDA's backward in one pass. A block walks one head of one segment from its last chunk to its first. Each of its eight
// warps owns 16 channels, and keeps those rows of Z, the fp32 gradient of the [K, V] state, in its accumulators:
//   dV = T^T (P^T dO + Ws Z)      dP = dO E^T      dA = -dV E^T      Z <- Z * decay + Qs^T dO - Ks^T dV
// With channels as rows, Q, K and W are register operands just as they are computed, and sums over tokens stay inside
// four lanes. S, E, P and T come from the forward's records; the decay and Q, K and W are computed again.
#include "delta_rule/hopper/backward_copies.cuh"
#include "delta_rule/hopper/backward_steps.cuh"
#include "primitives/grid.cuh"

namespace sennit::delta_rule::hopper {

// What a worker keeps from chunk to chunk.
struct Carried {
  Block dS[8];
  float fraction[2];  // the true gradient is dS / 2^fraction
  GateSums gate_sums;
};

// Without `Gradients` only dS moves on. That is the summary of a piece.
template <bool Gradients>
SENNIT_DEVICE void work_on_chunk(Carried& carried, BackwardShared& shared, const ScanBackwardParams& p,
                                 const ChannelGate& gate, int step, int warp) {
  const Recurrence& in = p.inputs;
  const int stage = step % 2, group = warp / 4, row_block = warp % 4;

  // Z, and Z E^T while the decay is found.
  Fragment Z[8];
  Block sum[4];
  pack_all(Z, carried.dS);
  if constexpr (Gradients) {
    mbarrier_wait(shared.errors_loaded, stage);
    begin_products(Z);
    product<kAssign>(sum, Z, over_columns(shared.errors));
    wgmma_commit();
  }
  mbarrier_wait(shared.inputs_loaded[stage], step / 2 % 2);
  Decay decay;
  int shift[2];
  const bool steep = find_decay(decay, shift, carried.fraction, shared, in, gate, step, warp);
  ChannelTerms terms;
  if constexpr (Gradients) {
    end_products(sum);
    pack_all(terms.dWs, sum);
    Fragment S[8];
    mbarrier_wait(shared.state_loaded, stage);
#pragma unroll
    for (int i = 0; i < 8; ++i) load_right(S[i], shared.state[group], row_block, i);
    row_products(terms.state_term, Z, S);
    for (int r = 0; r < 2; ++r) terms.state_term[r] *= power(shift[r]);
  }
  if (steep) {
    write_leaving<true, Gradients>(terms, shared, decay, shift, stage, warp);
  } else {
    write_leaving<false, Gradients>(terms, shared, decay, shift, stage, warp);
  }
  if (Gradients && step > 0) mbarrier_wait(shared.units_read, 1 - stage);
#pragma unroll
  for (int i = 0; i < 8; ++i) store(shared.d_state[group], row_block, i, Z[i]);
  fence_async_proxy();
  mbarrier_wait(shared.scan_loaded, stage);
  sync_workers();

  // dV. It takes the place of Ws once both warpgroups have read that.
  Fragment X[4];
  Block from_state[4];
  start_value_gradient(sum, X, shared, group);
  sync_workers();
  if constexpr (Gradients) {
#pragma unroll
    for (int i = 0; i < 4; ++i) park(shared, decay.log[i], i, warp);
  }
  end_products(sum);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    Fragment packed;
    pack(packed, sum[i]);
    store_transposed(shared.d_v, i, warp, packed);
  }
  fence_async_proxy();
  if constexpr (Gradients) {
    begin_products();
    product<kAssign, 8>(from_state, over_columns(shared.state[group]), over_columns(shared.d_o));
    wgmma_commit();
  }
  sync_workers();

  Fragment Q[4], K[4];
  if constexpr (Gradients) {
    Fragment dQ[4], dK[4];
    begin_products();
    product<kAssign, 8>(sum, over_columns(group ? shared.d_v : shared.d_o), over_columns(shared.errors));
    wgmma_commit();
    end_products<1>(from_state);
    pack_all(dQ, from_state);
    begin_products(dQ);
    product<kAssign, 8>(from_state, over_columns(shared.state[group]), over_columns(shared.d_v));
    wgmma_commit();
    end_products<1>(sum);
    write_square(shared, sum, group, row_block);
    end_products(from_state);
    pack_all(dK, from_state);
    sync_block();
    park(shared, dQ, 0, warp);
    park(shared, dK, 1, warp);
    if (steep) {
      with_state_aside(carried.dS, [&] { channel_gradients<true>(Q, K, decay, terms, shared, in.scale, stage, warp); });
    } else {
      channel_gradients<false>(Q, K, decay, terms, shared, in.scale, stage, warp);
    }
    arrive_named(kUnitsBarrier, kBackwardThreads);
  } else if (steep) {
    round_rows<true>(Q, K, shared, decay, in.scale, stage, warp);
  } else {
    round_rows<false>(Q, K, shared, decay, in.scale, stage, warp);
  }

  // The state's update runs while dg is found.
  start_state_update(carried.dS, Q, K, shared, decay, steep, shift);
  if constexpr (Gradients) {
    const int chunk = chunk_at(shared.walk, step);
    Block g[4];
    load_gate(g, shared.g[stage], in, shared.walk, chunk, warp);
    gate.differentiate(decay.log, g, in, shared.walk.tokens_in(chunk), carried.gate_sums);
    write_gate_gradient(shared.g[stage], decay.log, p, shared.walk, chunk, warp);
    fence_async_proxy();
  }
  end_products(carried.dS);
  sync_block();
}

// Makes the true gradient of the state that leaves a chunk that of the recorded one, unless it is that already.
SENNIT_DEVICE void take_fraction(Carried& carried, const ChunkRecord& record, bool scale, int warp) {
  for (int r = 0; r < 2; ++r) carried.fraction[r] = record.leaving_fraction[16 * warp + row_of(2 * r)];
  if (scale) scale_state(carried.dS, fast_exp2(carried.fraction[0]), fast_exp2(carried.fraction[1]));
}

template <bool Gradients>
SENNIT_DEVICE void run_workers(BackwardShared& shared, const ScanBackwardParams& p, int warp) {
  const Walk& walk = shared.walk;
  const ChannelGate gate(p.inputs, walk.head, warp, kHeadSize);
  Carried carried = {};
  const bool slice = Gradients && walk.last() && !walk.first();
  StateView<const float> from{};
  if (slice) {
    from = own_state<const float>(p.slice_states, walk.boundary(p.inputs, 0));
  } else if (walk.last()) {
    from = caller_state(p.d_final_state, walk.state(p.inputs), p.values_first);
  } else if (Gradients) {
    from = own_state<const float>(p.boundaries, walk.boundary(p.inputs, 1));
  }
  if (Gradients && !walk.last()) wait_for_previous_grid();
  load_state(carried.dS, from, warp);
  if (walk.chunks() > 0) take_fraction(carried, record_at(p, walk, 0), !slice, warp);
  clear_last_chunk(shared);

  SliceEnds ends = Gradients ? SliceEnds() : SliceEnds(p.cuts + walk.segment.cut);
#pragma unroll 1
  for (int step = 0; step < walk.chunks(); ++step) {
    if constexpr (Gradients) {
      if (p.mode.whole_states && step > 0) take_fraction(carried, record_at(p, walk, step), true, afresh(warp) & 7);
    } else {
      ends.at(chunk_at(walk, step), [&](int slice) {
        store_state(own_state(p.slice_states, walk.boundary(p.inputs, slice - walk.segment.piece)), warp, carried.dS);
      });
    }
    work_on_chunk<Gradients>(carried, shared, p, gate, step, afresh(warp) & 7);
  }

  // A segment starts with no fraction, so dS is now the true gradient.
  if constexpr (Gradients) {
    store_state(caller_state(walk.first() ? p.d_initial_state : nullptr, walk.state(p.inputs), p.values_first), warp,
                carried.dS);
    float* sums = p.gate_sums + int64_t(blockIdx.x) * 2 * kHeadSize + 16 * warp;
    for (int r = 0; r < 2; ++r) {
      const float dt_bias = row_sum(carried.gate_sums.dt_bias[r]), a_log = r ? 0.0f : row_sum(carried.gate_sums.a_log);
      if (lane_index() % 4 == 0) sums[row_of(2 * r)] = dt_bias, sums[kHeadSize + row_of(2 * r)] = a_log;
    }
    wait_for_previous_grid();  // so that this grid's end stands for the chain's too
  } else {
    store_state(own_state(p.boundaries, walk.boundary(p.inputs, 0)), warp, carried.dS);
  }
}

template <bool Gradients>
SENNIT_DEVICE void run_block(const ScanBackwardParams& p) {
  BackwardShared& shared = fixed_shared_memory<BackwardShared>();
  const int index = blockIdx.x / p.inputs.value_heads;
  const Walk walk{Gradients ? backward_segment(p.segments, p.segment_count, p.cuts, index) : p.cuts[index],
                  int(blockIdx.x % p.inputs.value_heads)};
  if (!Gradients) release_next_grid();
  if (walk.segment.pieces == 0 || (!Gradients && walk.first()) ||
      hands_over(p.marks, p.inputs, walk.segment.sequence, walk.head)) {
    if (Gradients && threadIdx.x < 2 * kHeadSize) p.gate_sums[int64_t(blockIdx.x) * 2 * kHeadSize + threadIdx.x] = 0.0f;
    if (blockIdx.x == 0) wait_for_previous_grid();
    return;
  }
  if (threadIdx.x == 0) {
    shared.walk = walk;
    for (Mbarrier& barrier : shared.inputs_loaded) mbarrier_init(barrier, 1);
    mbarrier_init(shared.scan_loaded, 1);
    mbarrier_init(shared.errors_loaded, 1);
    mbarrier_init(shared.state_loaded, 1);
    mbarrier_init(shared.units_read, 4);
    fence_async_proxy();
  }
  sync_block();

  const int warp = warp_index();
  if (warp < 8) {
    grow_registers<240>();
    run_workers<Gradients>(shared, p, warp);
  } else {
    shrink_registers<24>();
    run_copies<Gradients>(shared, p);
  }
}

SENNIT_KERNEL(kBackwardThreads, 1) kda_hopper_backward(SENNIT_PARAMS(ScanBackwardParams) p) { run_block<true>(p); }

SENNIT_KERNEL(kBackwardThreads, 1) kda_hopper_backward_summary(SENNIT_PARAMS(ScanBackwardParams) p) {
  run_block<false>(p);
}

}  // namespace sennit::delta_rule::hopper
