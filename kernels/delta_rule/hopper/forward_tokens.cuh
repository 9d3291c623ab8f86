// The forward's two token warpgroups, in which a warp owns 16 tokens of a chunk. The key group finds
// A, T and E. The query group finds P and o, and issues the copies.
#pragma once

#include "delta_rule/hopper/forward_inputs.cuh"
#include "delta_rule/hopper/forward_scores.cuh"
#include "delta_rule/hopper/inverse.cuh"
#include "tiles/product.cuh"

namespace sennit::delta_rule::hopper {

SENNIT_DEVICE bool leads_group() { return thread_index() % 128 == 0; }

// E = T (V - Ks S)
SENNIT_DEVICE void find_errors(ForwardShared& shared, const ScanForwardParams& p, Fragment& own, Fragment (&Ks)[8],
                               int chunk, int warp) {
  store(shared.inverse, warp, warp, own);
  sync_named(kKeyBarrier, 128);
  invert(shared.inverse, warp, kKeyBarrier, kInverseBarrier);
  Tile& values = shared.values[chunk % 2];
  mbarrier_wait(shared.values_loaded[chunk % 2], chunk / 2 % 2);
  clear_own_tail(values, shared.walk.tokens_in(chunk), warp);
  mbarrier_wait(shared.state_ready, chunk % 2);
  // Half of the values at a time, because Ks and all sums together do not fit in the registers.
#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    Block rest[4];
#pragma unroll
    for (int column = 0; column < 4; ++column) {
      Fragment V;
      load(V, values.panels[half], warp, column);
      unpack(rest[column], V);
    }
    begin_products(rest, Ks);
    product<kSubtract>(rest, Ks, over_rows(shared.state[0].panels[half]));
    wgmma_commit();
    end_products(rest);
    store_rows(values.panels[half], warp, rest);
  }
  fence_async_proxy();
  sync_named(kKeyBarrier, 128);

  if (p.records && leads_group()) {
    bulk_store(record_of(p, shared.walk, chunk)->inverse, shared_address(&shared.inverse), sizeof(Panel));
    store_commit();
  }
  sync_warp();
  Block E[8];
  begin_products();
  product<kAssign, 4>(E, over_columns(shared.inverse), over_rows(values));
  wgmma_commit();
  end_products(E);
  if (leads_group()) store_wait<0>();
  sync_warp();
  sync_named(kKeyBarrier, 128);
  store_rows(values, warp, E);
  warp_publish(shared.errors_ready);
  sync_warp();
}

// Completes P in its panel, and puts Qs where o will be.
SENNIT_DEVICE void write_queries(ForwardShared& shared, Fragment& own, const Fragment (&Qs)[8], int warp) {
  for (int i = 0; i < 4; ++i) own[i] &= lower_mask(i, 1);
  store(shared.scores, warp, warp, own);
#pragma unroll
  for (int column = 0; column < 8; ++column) store(shared.o, warp, column, Qs[column]);
  fence_async_proxy();
}

// The copies around a chunk, each issued by another warp so that they do not wait for each other.
SENNIT_DEVICE void issue_copies(ForwardShared& shared, const ScanForwardParams& p, int chunk, int warp) {
  mbarrier_wait(shared.state_ready, chunk % 2);
  if (warp == 1) mbarrier_wait(shared.released[chunk % 2], chunk / 2 % 2);
  if (lane_index() != 0) return;
  if (warp == 0 && p.records) {
    ChunkRecord* record = record_of(p, shared.walk, chunk);
    bulk_store(record->state, shared_address(shared.state), sizeof(shared.state));
    bulk_store(record->scores, shared_address(&shared.scores), sizeof(Panel));
    store_commit();
  } else if (warp == 1) {
    load_stage(shared, p, chunk + 2);
  } else if (warp == 2 && chunk > 0) {
    load_values(shared, p, chunk + 1);  // the state's update has read the last E
  } else if (warp == 3) {
    prefetch_stage(shared, p, chunk + 3);
  }
}

// o = Qs S + P E
SENNIT_DEVICE void find_outputs(ForwardShared& shared, const ScanForwardParams& p, int chunk, int warp) {
  const Tile& E = shared.values[chunk % 2];
  if (p.records && leads_group()) {
    store_wait<0>();  // the state
    bulk_store(record_of(p, shared.walk, chunk)->errors, shared_address(&E), sizeof(Tile));
  }
  sync_warp();
  Block o[8];
  begin_products();
  product<kAssign, 8>(o, over_columns(shared.o), over_rows(shared.state));
  product<kAdd, 4>(o, over_columns(shared.scores), over_rows(E));
  wgmma_commit();
  end_products(o);
  warp_arrive(shared.state_read);
  sync_named(kQueryBarrier, 128);
  store_rows(shared.o, warp, o);
  fence_async_proxy();
  sync_named(kQueryBarrier, 128);
  store_chunk(p.o, p.inputs, shared.walk, chunk, shared.o, thread_index() % 128, 128);
  if (leads_group()) store_commit();
}

// The groups share one loop, and so one copy of the scores' code. The query group starts two chunks early.
SENNIT_DEVICE void run_tokens(ForwardShared& shared, const ScanForwardParams& p, int token_warp) {
  const bool keys = token_warp < 4;
  for (int j = token_warp % 4 + 1; j < 4; ++j) store(keys ? shared.inverse : shared.scores, token_warp % 4, j, {});
  if (!keys) {
    if (leads_group()) {
#pragma unroll 1
      for (int chunk = 0; chunk < 2; ++chunk) load_stage(shared, p, chunk), load_values(shared, p, chunk);
    }
    sync_warp();
  }
#pragma unroll 1
  for (int chunk = keys ? 0 : -2; chunk < shared.walk.chunks(); ++chunk) {
    const int warp = afresh(token_warp) & 3;
    // The scores hide the load, and no fence comes before their end to wait for it.
    TokenNumber beta;
    if (!keys) fetch_beta(beta, shared.walk, p.inputs.beta, chunk + 2, warp);
    if (chunk >= 0) {
      // Warps of the same number share a scheduler, so the groups take the rows in opposite orders.
      const int row_block = keys ? warp : 3 - warp;
      Fragment own = {}, rows[8] = {};
      mbarrier_wait(shared.prepared[chunk % 2], chunk / 2 % 2);
      find_scores(own, rows, keys ? shared.inverse : shared.scores, shared, chunk % 2, keys, row_block);
      warp_arrive(shared.released[chunk % 2]);
      if (keys) {
        find_errors(shared, p, own, rows, chunk, warp);
        continue;
      }
      if (leads_group()) store_wait<0>();  // the last chunk's E and o
      sync_warp();
      sync_named(kQueryBarrier, 128);
      write_queries(shared, own, rows, row_block);
      sync_named(kQueryBarrier, 128);
      issue_copies(shared, p, chunk, warp);
      sync_warp();
    }
    if (chunk + 2 < shared.walk.chunks()) measure(shared, p, beta, chunk + 2, warp);
    sync_warp();
    if (chunk < 0) continue;
    mbarrier_wait(shared.errors_ready, chunk % 2);
    find_outputs(shared, p, chunk, warp);
    sync_warp();
  }
  if (leads_group()) store_wait<0>();
}

}  // namespace sennit::delta_rule::hopper
