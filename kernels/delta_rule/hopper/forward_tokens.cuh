// The forward's two token warpgroups, in which warp I owns tokens 16 I to 16 I + 15 of a chunk. The key group finds
// A, T and E. The query group finds P and o, and issues the copies.
#pragma once

#include "delta_rule/hopper/forward_shared.cuh"
#include "delta_rule/hopper/inverse.cuh"
#include "tiles/product.cuh"

namespace sennit::delta_rule::hopper {

// Adds the steep warps' shares of the diagonal block, in a fixed order.
SENNIT_DEVICE void add_steep_scores(Block& sum, const ForwardShared& shared, int stage, int which, int warp) {
#pragma unroll 1
  for (int source = 0; source < 8; ++source) {
    if (!shared.steep[stage].at[source]) continue;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const uint32_t pair = shared.steep_scores[source][which][warp][i][lane_index()];
      sum[2 * (i + i / 2)] += low_bf16(pair);
      sum[2 * (i + i / 2) + 1] += high_bf16(pair);
    }
  }
}

// The warp's rows of P (from Q, with the diagonal) or of A (from K, without), and its rows of Qs or Ks.
template <bool Keys>
SENNIT_DEVICE void find_scores(Fragment (&scores)[4], Fragment (&rows)[8], ForwardShared& shared, int chunk, int warp) {
  const int stage = chunk % 2;
  const FactorTables& factors = shared.factors[stage];
  mbarrier_wait(shared.prepared[stage], chunk / 2 % 2);
  load_rows(rows, Keys ? shared.k[stage] : shared.q[stage], warp);
  const bool steep = reinterpret_cast<const uint64_t&>(shared.steep[stage]) != 0;

  // Two blocks at a time, to have four independent sums. A block above the diagonal is masked below.
#pragma unroll
  for (int first = 0; first < 4; first += 2) {
    Block sums[2];
    fill(sums[0], 0.0f);
    fill(sums[1], 0.0f);
    if (first <= warp) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int j = first + i % 2, step = i / 2;
        Fragment W;
        load_right(W, shared.g[stage], j, step);
        scale_columns(W, factors.between[FactorTables::pair(warp, min(j, warp))], step);
        multiply(sums[i % 2], rows[step], W);
      }
    }
#pragma unroll
    for (int j = first; j < first + 2; ++j) {
      if (steep && j == warp) add_steep_scores(sums[j - first], shared, stage, Keys, warp);
      pack(scores[j], sums[j - first]);
#pragma unroll
      for (int p = 0; p < 4; ++p) scores[j][p] &= j < warp ? ~0u : j == warp ? lower_mask(p, !Keys) : 0u;
    }
  }
#pragma unroll
  for (int step = 0; step < 8; ++step) scale_columns(rows[step], factors.enter[warp], step);
  sync_warp();
  if (lane_index() == 0) mbarrier_arrive(shared.released[stage]);
}

// E = T (V - Ks S)
SENNIT_DEVICE void run_keys(ForwardShared& shared, const ScanForwardParams& p, const Walk& walk, Job job, int warp) {
  const bool leader = threadIdx.x % 128 == 0;
#pragma unroll 1
  for (int chunk = 0; chunk < walk.chunks(); ++chunk) {
    warp = afresh(warp) & 3;
    Tile& values = shared.values[chunk % 2];
    Fragment A[4], Ks[8];
    find_scores<true>(A, Ks, shared, chunk, warp);
    invert(shared.inverse, A, warp, kKeyBarrier);

    mbarrier_wait(shared.values_loaded[chunk % 2], chunk / 2 % 2);
    const int tokens = job == Job::kTransition ? 0 : walk.tokens_in(chunk);
    if (tokens < kChunk) {
      clear_rows(values, max(tokens, 16 * warp), 16 * warp + 16, lane_index(), 32);
      sync_warp();
    }
    // Half of the values at a time, because Ks and all sums together do not fit in the registers.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Block rest[4];
#pragma unroll
      for (int column = 0; column < 4; ++column) {
        Fragment V;
        load(V, values.panels[half], warp, column);
        unpack(rest[column], V);
      }
      if (half == 0) mbarrier_wait(shared.state_ready, chunk % 2);
      begin_products(rest, Ks);
      product<kSubtract>(rest, Ks, over_rows(shared.state[0].panels[half]));
      wgmma_commit();
      end_products(rest);
      store_rows(values.panels[half], warp, rest);
    }
    fence_async_proxy();
    sync_named(kKeyBarrier, 128);

    Block sum[8];
    begin_products();
    product<kAssign, 4>(sum, over_columns(shared.inverse), over_rows(values));
    wgmma_commit();
    if (leader && p.records) {
      bulk_store(record_of(p, walk, chunk)->inverse, shared_address(&shared.inverse), sizeof(Panel));
      store_commit();
    }
    end_products(sum);
    sync_named(kKeyBarrier, 128);
    store_rows(values, warp, sum);
    warp_publish(shared.errors_ready);
    if (p.records) {
      if (leader) store_wait<0>();
      sync_named(kKeyBarrier, 128);
    }
  }
}

SENNIT_DEVICE void load_values(ForwardShared& shared, const ScanForwardParams& p, const Walk& walk, int chunk) {
  if (chunk >= walk.chunks()) return;
  mbarrier_arrive_expecting(shared.values_loaded[chunk % 2], sizeof(Tile));
  load_tile(shared.values[chunk % 2], p.v, walk.place(chunk), shared.values_loaded[chunk % 2]);
}

SENNIT_DEVICE void load_stage(ForwardShared& shared, const ScanForwardParams& p, const Walk& walk, int chunk) {
  if (chunk >= walk.chunks()) return;
  const int stage = chunk % 2;
  load_inputs(shared.q[stage], shared.k[stage], shared.g[stage], p.inputs, walk.place(chunk),
              shared.inputs_loaded[stage], 0);
}

// o = Qs S + P E
SENNIT_DEVICE void run_queries(ForwardShared& shared, const ScanForwardParams& p, const Walk& walk, Job job, int warp) {
  const int thread = threadIdx.x % 128;
  const bool leader = thread == 0, outputs = job == Job::kOutputs;
  if (leader) {
    for (int chunk = 0; chunk < 2; ++chunk) {
      load_stage(shared, p, walk, chunk);
      load_values(shared, p, walk, chunk);
    }
  }
#pragma unroll 1
  for (int chunk = 0; chunk < walk.chunks(); ++chunk) {
    warp = afresh(warp) & 3;
    if (outputs) {
      Fragment P[4], Qs[8];
      find_scores<false>(P, Qs, shared, chunk, warp);
      if (leader) store_wait<0>();  // the last chunk's P, E and o
      sync_named(kQueryBarrier, 128);
#pragma unroll
      for (int j = 0; j < 4; ++j) store(shared.scores, warp, j, P[j]);
#pragma unroll
      for (int column = 0; column < 8; ++column) store(shared.o, warp, column, Qs[column]);
      fence_async_proxy();
      sync_named(kQueryBarrier, 128);
    } else {
      mbarrier_wait(shared.prepared[chunk % 2], chunk / 2 % 2);
      warp_publish(shared.released[chunk % 2]);
    }
    if (leader) {
      mbarrier_wait(shared.released[chunk % 2], chunk / 2 % 2);
      load_stage(shared, p, walk, chunk + 2);
    }
    mbarrier_wait(shared.state_ready, chunk % 2);
    if (leader && chunk > 0) load_values(shared, p, walk, chunk + 1);  // the update has read the last E
    if (!outputs) {
      warp_publish(shared.errors_ready);
      continue;
    }

    Block o[8];
    ChunkRecord* record = p.records && leader ? record_of(p, walk, chunk) : nullptr;
    if (record) {
      bulk_store(record->state, shared_address(shared.state), sizeof(shared.state));
      store_commit();
    }
    sync_warp();
    begin_products();
    product<kAssign, 8>(o, over_columns(shared.o), over_rows(shared.state));
    wgmma_commit();
    end_products(o);
    if (record) store_wait<0>();
    warp_publish(shared.errors_ready);
    mbarrier_wait(shared.errors_ready, chunk % 2);

    begin_products();
    product<kAdd, 4>(o, over_columns(shared.scores), over_rows(shared.values[chunk % 2]));
    wgmma_commit();
    if (record) {
      bulk_store(record->errors, shared_address(&shared.values[chunk % 2]), sizeof(Tile));
      bulk_store(record->scores, shared_address(&shared.scores), sizeof(Panel));
    }
    end_products(o);
    store_rows(shared.o, warp, o);
    fence_async_proxy();
    sync_named(kQueryBarrier, 128);
    store_chunk(p.o, p.inputs, walk, chunk, shared.o, thread, 128);
    if (leader) store_commit();
  }
  if (leader) store_wait<0>();
}

}  // namespace sennit::delta_rule::hopper
