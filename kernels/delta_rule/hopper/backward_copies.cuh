// The backward's third warpgroup, which does its traffic with global memory and finishes dq, dk and dbeta. It meets the
// workers three times in a chunk, each time when some tiles have become free or finished.
#pragma once

#include "delta_rule/activations.cuh"
#include "delta_rule/hopper/backward_shared.cuh"
#include "tiles/elements.cuh"

namespace sennit::delta_rule::hopper {

// The loads of one step, which one thread issues.
struct Loads {
  BackwardShared& shared;
  const ScanBackwardParams& p;
  int step;

  SENNIT_DEVICE const ChunkRecord& record() const { return record_at(p, shared.walk, step); }
  SENNIT_DEVICE Place place() const { return shared.walk.place(chunk_at(shared.walk, step)); }

  SENNIT_DEVICE void inputs() const {
    const int stage = step % 2;
    Mbarrier& loaded = shared.inputs_loaded[stage];
    load_inputs(shared.q[stage], shared.k[stage], shared.g[stage], p.inputs, p.maps, place(), loaded,
                sizeof(ChunkScalars));
    bulk_load(shared_address(&shared.scalars[stage]), &record().scalars, sizeof(ChunkScalars), loaded);
  }

  // dO, P and T.
  SENNIT_DEVICE void scan() const {
    mbarrier_arrive_expecting(shared.scan_loaded, sizeof(Tile) + sizeof(shared.squares));
    load_tile(shared.d_o, p.d_o, place(), shared.scan_loaded);
    bulk_load(shared_address(shared.squares), record().scores, sizeof(shared.squares), shared.scan_loaded);
  }

  SENNIT_DEVICE void errors() const {
    mbarrier_arrive_expecting(shared.errors_loaded, sizeof(Tile));
    bulk_load(shared_address(&shared.errors), record().errors, sizeof(Tile), shared.errors_loaded);
  }

  SENNIT_DEVICE void state() const {
    mbarrier_arrive_expecting(shared.state_loaded, sizeof(shared.state));
    bulk_load(shared_address(shared.state), record().state, sizeof(shared.state), shared.state_loaded);
  }

  // These tiles are free only just before they are needed, so their contents come as far as the L2 cache early.
  SENNIT_DEVICE void prefetch_scan() const {
    prefetch_tile(p.d_o, place());
    bulk_prefetch(record().scores, sizeof(shared.squares));
  }
  SENNIT_DEVICE void prefetch_state() const { bulk_prefetch(record().state, sizeof(shared.state)); }
};

// A thread's token in the chunk, or a negative number. The first two warps have none.
SENNIT_DEVICE int beta_token(const Walk& walk, int chunk) {
  const int token = thread_index() % 128 - 64;
  return token < walk.tokens_in(chunk) ? token : -1;
}

SENNIT_DEVICE float find_beta_slope(const Recurrence& in, const Walk& walk, int chunk) {
  const int token = beta_token(walk, chunk);
  if (token < 0) return 0.0f;
  const float beta =
      load_float(in.beta.data, walk.offset(in.beta, chunk) + token * in.beta.token_stride, in.beta.dtype);
  return activate_beta(beta, in.beta_ceiling).slope;
}

SENNIT_DEVICE void write_beta_gradient(const BackwardShared& shared, const ScanBackwardParams& p, int chunk,
                                       float slope) {
  const int token = beta_token(shared.walk, chunk);
  if (token < 0) return;
  float sum = 0.0f;
#pragma unroll
  for (int warp = 0; warp < 8; ++warp) sum += shared.parked[warp][token / 16][0].d_b[column_slot(token % 16)];
  store_float(p.d_beta.data, shared.walk.row(p.inputs, chunk) + token * p.inputs.value_heads, p.d_beta.dtype,
              sum * slope);
}

// The L2 norm's backward takes out of d its part along x, and the result replaces x. A lane does half of a token: this
// warpgroup has too few registers for the tensor cores.
SENNIT_DEVICE void project_gradient(Tile& tile, const Tile& gradient, const float* norms, bool normalize) {
  using Piece = Vector<uint32_t, 4>;
  const int token = thread_index() / 32 % 4 * 16 + lane_index() % 16, panel = lane_index() / 16;
  Piece* xs = tile.panels[panel].pieces[token];
  const Piece* ds = gradient.panels[panel].pieces[token];
  float along = 0.0f;
#pragma unroll 1
  for (int i = 0; i < (normalize ? 8 : 0); ++i) {
    const Piece x = xs[(i ^ token) & 7], d = ds[(i ^ token) & 7];
    uint32_t sums = 0;
    for (int p = 0; p < 4; ++p) sums = fma_bf16(x.at[p], d.at[p], sums);
    along += low_bf16(sums) + high_bf16(sums);
  }
  const float norm = norms[column_slot(token)], part = -(along + shuffle_xor(along, 16)) * norm * norm;
  const uint32_t weight = pack_bf16(part, part);
#pragma unroll 1
  for (int i = 0; i < 8; ++i) {
    Piece x = xs[(i ^ token) & 7];
    const Piece d = ds[(i ^ token) & 7];
    for (int p = 0; p < 4; ++p) x.at[p] = fma_bf16(x.at[p], weight, d.at[p]);
    xs[(i ^ token) & 7] = x;
  }
}

template <bool Gradients>
SENNIT_DEVICE void run_copies(BackwardShared& shared, const ScanBackwardParams& p) {
  const Walk& walk = shared.walk;
  const auto leads = [] { return thread_index() % 128 == 0; };
  const auto store = [&](const DenseRows& rows, int chunk, const Tile& tile) {
    store_chunk(rows, p.inputs, walk, chunk, tile, thread_index() % 128, 128);
  };
  if (leads() && walk.chunks() > 0) {
    const Loads first{shared, p, 0};
    first.inputs();
    first.scan();
    if (Gradients) first.errors(), first.state();
  }
#pragma unroll 1
  for (int step = 0; step < walk.chunks(); ++step) {
    const int chunk = chunk_at(walk, step);
    const Loads next{shared, p, step + 1};
    const bool loads = leads() && chunk > 0;
    if (loads) next.inputs(), next.prefetch_scan();
    if constexpr (!Gradients) {
      sync_warp();
      sync_block();
      if (loads) next.scan();
      continue;
    }
    const float slope = find_beta_slope(p.inputs, walk, chunk);
    sync_warp();

    sync_block();  // dV is finished, and E is free
    if (loads) next.errors();
    store(p.dv, chunk, shared.d_v);
    if (loads) next.prefetch_state();
    if (leads()) store_commit(), store_wait<0>();
    sync_warp();

    sync_named(kUnitsBarrier, kBackwardThreads);  // d_unit and the shares of db are finished
    const int stage = step % 2;
    write_beta_gradient(shared, p, chunk, slope);
    sync_warp();
    project_gradient(shared.q[stage], shared.d_unit[0], shared.scalars[stage].tokens.q_norm, p.inputs.normalize);
    fence_async_proxy();

    sync_block();  // dg is finished, and dO, dP, dA and S are free
    if (loads) next.scan(), next.state();
    sync_warp();
    project_gradient(shared.k[stage], shared.d_unit[1], shared.scalars[stage].tokens.k_norm, p.inputs.normalize);
    warp_publish(shared.units_read);
    sync_named(kCopiersBarrier, 128);
    store(p.dq, chunk, shared.q[stage]);
    store(p.dk, chunk, shared.k[stage]);
    if (p.inputs.g.dtype != kFloat32) store(p.dg, chunk, shared.g[stage]);
    if (leads()) store_commit(), store_wait<0>();
    sync_warp();
    if (walk.tokens_in(chunk) < kChunk)
      sync_named(kCopiersBarrier, 128);  // all threads stored from the tiles that are loaded next
  }
}

}  // namespace sennit::delta_rule::hopper
