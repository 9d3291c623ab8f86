// The summaries of KDA's pieces. Eight warps own 16 channels each while they prepare K and W, two chunks ahead, and
// then 16 rows of M and H. In between, four warps find A and turn K and W into Ks and Ws, and four more find T.
#include "delta_rule/hopper/factor_tables.cuh"
#include "delta_rule/hopper/gate.cuh"
#include "delta_rule/hopper/inverse.cuh"
#include "delta_rule/hopper/summary.cuh"
#include "delta_rule/hopper/token_numbers.cuh"
#include "primitives/grid.cuh"

namespace sennit::delta_rule::hopper {

// Named barriers.
constexpr int kScoresBarrier = 1, kDiagonalBarrier = 2, kInverseBarrier = 3;

constexpr int kStages = 4;

// What a chunk has besides its matrices. Vectors are placed by column_slot().
struct Stage {
  FactorTables factors;
  uint32_t leave[4][kHeadSize / 2];  // from each block to the chunk's end, like the factors
  float whole[kHeadSize];            // the decay of M as it is held, a power of two
  float fraction[kHeadSize];         // with this chunk in it, the true M is 2^fraction times that
  TokenScalars scalars;
  Vector<uint8_t, 8> steep;  // for each channel warp

  Mbarrier loaded, values_loaded;
  Mbarrier measured;  // the scalars are written, and the raw k has been read
  Mbarrier prepared;  // K, W and their factors are written
  Mbarrier scored;    // -A is written
  Mbarrier ready;     // Ks, Ws and T are written
  Mbarrier done;
};

struct SummaryShared {
  Tile k[kStages], g[kStages];  // the inputs, in their place K and W, and then Ks and Ws
  Tile values[2];
  Panel inverse[3];
  SteepScoresOf<1> steep_scores[8];
  Stage stages[kStages];
  Walk walk;
};
static_assert(sizeof(SummaryShared) <= kScanSharedBytes);

// Counts chunks from the piece's end. None of them has a tail.
struct Turn {
  SummaryShared& shared;
  uint32_t count;

  SENNIT_DEVICE Stage& stage() const { return shared.stages[count % kStages]; }
  SENNIT_DEVICE Tile& k() const { return shared.k[count % kStages]; }
  SENNIT_DEVICE Tile& g() const { return shared.g[count % kStages]; }
  SENNIT_DEVICE int chunk() const { return shared.walk.chunks() - 1 - count; }
  SENNIT_DEVICE void wait(Mbarrier Stage::* barrier) const { mbarrier_wait(stage().*barrier, count / kStages % 2); }

  // For Summary::step.
  static constexpr bool kWeighsReads = false;
  SENNIT_DEVICE void wait_for_values() const { wait(&Stage::values_loaded); }
  SENNIT_DEVICE auto writes(int half) const { return over_columns(g().panels[half]); }
  SENNIT_DEVICE auto reads() const { return over_rows(k()); }
  SENNIT_DEVICE auto values() const { return over_rows(shared.values[count % 2]); }
  SENNIT_DEVICE Panel& inverse() const { return shared.inverse[count % 3]; }
  SENNIT_DEVICE void pack_written(Fragment& packed, const Block& x, int) const { pack(packed, x); }
  SENNIT_DEVICE void decay(Block (&M)[8]) const {
    scale_channels(M, stage().whole, [](float factor) { return factor; });
  }

  template <class Factor>
  static SENNIT_DEVICE void scale_channels(Block (&M)[8], const float* slots, Factor factor) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto own = load_columns(slots, i);
#pragma unroll
      for (int e = 0; e < 8; ++e) M[i][e] *= factor(own.at[own_column(e)]);
    }
  }
};

template <bool Steep>
SENNIT_DEVICE void write_operands(const Turn& turn, const Decay& decay, const int (&end)[2], int warp) {
  Stage& stage = turn.stage();
  const Factors<Steep> factors{decay};
  write_factors(stage.factors, factors, warp);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int j = lane_index() % 4;
    int anchor = factors.column_anchor(0, r);
#pragma unroll
    for (int other = 1; other < 4; ++other) anchor = j == other ? factors.column_anchor(other, r) : anchor;
    reinterpret_cast<uint16_t*>(stage.leave[j])[row_slot(warp, r)] = power_pair(end[r] - anchor);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const TokenBlock x(turn.k(), stage.scalars, i, warp);
    Block up, down;
#pragma unroll
    for (int e = 0; e < 8; ++e) up[e] = factors.up(i, e), down[e] = factors.down(i, e);
    Fragment packed;
    pack_product(packed, x.k, up);
    store_transposed(turn.k(), i, warp, packed);
    pack_product(packed, x.w, down);
    store_transposed(turn.g(), i, warp, packed);
    if constexpr (Steep) write_steep_scores(turn.shared.steep_scores[warp], x, decay.log[i], i);
  }
}

SENNIT_DEVICE void prepare(Summary& summary, const Turn& turn, const Recurrence& in, const ChannelGate& gate,
                           int warp) {
  Stage& stage = turn.stage();
  Decay decay;
  turn.wait(&Stage::loaded);
  load_gate(decay.log, turn.g(), in, turn.shared.walk, turn.chunk(), warp);
  gate.activate(decay.log, in, kChunk);
  float fraction[2] = {};
  const bool steep = decay.accumulate(fraction);
  // G is moved so that it ends on a whole number, with what the later chunks have left over.
  int end[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (turn.count > 0) fraction[r] += Turn{turn.shared, turn.count - 1}.stage().fraction[row_slot(warp, r)];
    end[r] = decay.start[4][r] + take_whole(fraction[r]);
  }
  for_chunk([&](int i, int e) { decay.log[i][e] -= fraction[own_row(e)]; });
  if (const int r = lane_index() % 4; r < 2) {
    stage.fraction[row_slot(warp, r)] = r ? fraction[1] : fraction[0];
    stage.whole[row_slot(warp, r)] = power(r ? end[1] : end[0]);
  }
  pin(decay.log);
  turn.wait(&Stage::measured);
  if (lane_index() == 0) stage.steep.at[warp] = steep;
  if (steep) {
    if (turn.count > 0) Turn{turn.shared, turn.count - 1}.wait(&Stage::scored);  // steep_scores has one copy
    with_state_aside(summary.H, [&] { write_operands<true>(turn, decay, end, warp); });
  } else {
    write_operands<false>(turn, decay, end, warp);
  }
  warp_arrive(stage.prepared);
}

SENNIT_DEVICE void run_channels(SummaryShared& shared, const ScanForwardParams& p, uint32_t turns, int warp) {
  const ChannelGate gate(p.inputs, shared.walk.head, warp, kHeadSize);
  Summary summary(warp);
#pragma unroll 1
  for (uint32_t count = 0; count < turns + 2; ++count) {
    if (count < turns) prepare(summary, {shared, count}, p.inputs, gate, afresh(warp) & 7);
    if (count < 2) continue;
    const Turn turn{shared, count - 2};
    turn.wait(&Stage::ready);
    summary.step(turn);
    warp_arrive(turn.stage().done);
  }
  Turn::scale_channels(summary.M, Turn{shared, turns - 1}.stage().fraction, [](float x) { return fast_exp2(x); });
  summary.store(p.transitions, p.boundaries, blockIdx.x, warp);
}

// The ten blocks of -A, dealt out in turn.
SENNIT_DEVICE void find_scores(const Turn& turn, int warp) {
  const Stage& stage = turn.stage();
#pragma unroll 1
  for (int pair = 3 - warp; pair < 10; pair += 4) {
    const int i = (pair >= 1) + (pair >= 3) + (pair >= 6), j = pair - FactorTables::pair(i, 0);
    Block sums[2] = {};  // two, so that a product need not wait for the one before it
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      Fragment K, W;
      load(K, turn.k(), i, step), load_right(W, turn.g(), j, step);
      scale_columns(W, stage.factors.between[pair], step);
      multiply(sums[step % 2], K, W);
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) sums[0][e] += sums[1][e];
    if (j == i) add_steep_scores(sums[0], turn.shared.steep_scores, stage.steep, 0, i);
    Fragment packed;
    pack(packed, sums[0]);
    for (uint32_t& both : packed) both ^= kSigns;
    store(turn.inverse(), i, j, packed);
  }
}

SENNIT_DEVICE void scale_own_rows(Tile& tile, const uint32_t* factors, int warp) {
#pragma unroll
  for (int first = 0; first < 8; first += 4) {
    Fragment x[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) load(x[i], tile, warp, first + i), scale_columns(x[i], factors, first + i);
#pragma unroll
    for (int i = 0; i < 4; ++i) store(tile, warp, first + i, x[i]);
  }
}

// One thread starts the copies of k and g. An fp32 gate only goes as far as the L2 cache.
SENNIT_DEVICE void load_stage(const Turn& turn, const ScanForwardParams& p) {
  const bool wide = p.inputs.g.dtype == kFloat32;
  Mbarrier& loaded = turn.stage().loaded;
  Place at = turn.shared.walk.place(turn.chunk());
  mbarrier_arrive_expecting(loaded, (wide ? 1 : 2) * sizeof(Tile));
  wide ? prefetch_tile(p.maps.g, at) : load_tile(turn.g(), p.maps.g, at, loaded);
  at.head /= p.inputs.group;
  load_tile(turn.k(), p.maps.k, at, loaded);
}

SENNIT_DEVICE void run_scores(SummaryShared& shared, const ScanForwardParams& p, uint32_t turns, int warp) {
  for (Panel& panel : shared.inverse) {
    for (int j = warp + 1; j < 4; ++j) store(panel, warp, j, {});
  }
#pragma unroll 1
  for (uint32_t count = 0; count < turns; ++count) {
    const Turn turn{shared, count};
    const int own = afresh(warp) & 3;
    turn.wait(&Stage::prepared);
    find_scores(turn, own);
    warp_arrive(turn.stage().scored);
    sync_named(kScoresBarrier, 128);
    scale_own_rows(turn.k(), turn.stage().factors.enter[own], own);
    scale_own_rows(turn.g(), turn.stage().leave[own], own);
    warp_publish(turn.stage().ready);
    if (own > 0) continue;
    if (count >= 2) Turn{shared, count - 2}.wait(&Stage::done);
    if (elect_lane()) {
      if (count >= 2 && count + 2 < turns) load_stage({shared, count + 2}, p);
      mbarrier_arrive_expecting(turn.stage().values_loaded, sizeof(Tile));
      load_tile(shared.values[count % 2], p.v, shared.walk.place(turn.chunk()), turn.stage().values_loaded);
    }
    sync_warp();
  }
}

SENNIT_DEVICE void measure(const Turn& turn, const Recurrence& in, const TokenNumber& beta, int token, int warp) {
  turn.wait(&Stage::loaded);
  float squares[2] = {};
  if (in.normalize) {
    Block all = {};
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      Fragment x;
      load(x, turn.k(), warp, step), multiply(all, x, x);
    }
    diagonal(squares, all);
  }
  if (lane_index() % 4 < 2) {
    TokenScalars& scalars = turn.stage().scalars;
    scalars.k_norm[column_slot(token)] = in.normalize ? inverse_norm(lane_index() % 2 ? squares[1] : squares[0]) : 1.0f;
    scalars.b[column_slot(token)] = activate_beta(beta.value(in.beta.dtype), in.beta_ceiling).value;
  }
  warp_arrive(turn.stage().measured);
}

// Finds T for one chunk, and then the norms and b for the second after it.
SENNIT_DEVICE void run_inverse(SummaryShared& shared, const Recurrence& in, uint32_t turns, int warp) {
#pragma unroll 1
  for (uint32_t count = 0; count < turns + 2; ++count) {
    const Turn turn{shared, count}, earlier{shared, count - 2};
    const int own = afresh(warp) & 3, token = 16 * own + row_of(lane_index() % 2 * 2);
    TokenNumber beta;
    const int64_t index = shared.walk.offset(in.beta, turn.chunk()) + token * in.beta.token_stride;
    beta.fetch(TokenNumber::address(in.beta, index), in.beta.dtype, count < turns);
    if (count >= 2) {
      earlier.wait(&Stage::scored);
      invert(earlier.inverse(), own, kDiagonalBarrier, kInverseBarrier);
      warp_publish(earlier.stage().ready);
    }
    if (count < turns) measure(turn, in, beta, token, own);
  }
}

SENNIT_KERNEL(kForwardThreads, 1) kda_hopper_summary(SENNIT_PARAMS(ScanForwardParams) p) {
  wait_for_previous_grid(), release_next_grid();
  SummaryShared& shared = fixed_shared_memory<SummaryShared>();
  const Walk walk{p.segments[blockIdx.x / p.inputs.value_heads], int(blockIdx.x % p.inputs.value_heads)};
  if (!takes_summary(walk, p.marks, p.inputs, p.transitions)) return;
  const uint32_t turns = shuffle(walk.chunks(), 0);
  if (threadIdx.x == 0) {
    shared.walk = walk;
    for (Stage& stage : shared.stages) {
      mbarrier_init(stage.loaded, 1), mbarrier_init(stage.values_loaded, 1), mbarrier_init(stage.measured, 4);
      mbarrier_init(stage.prepared, 8), mbarrier_init(stage.scored, 4);
      mbarrier_init(stage.ready, 8), mbarrier_init(stage.done, 8);
    }
    fence_async_proxy();
#pragma unroll 1
    for (uint32_t count = 0; count < min(turns, uint32_t(kStages)); ++count) load_stage({shared, count}, p);
  }
  sync_block();

  const int warp = warp_index();
  if (warp < 8) {
    grow_registers<208>();
    run_channels(shared, p, turns, warp);
  } else if (warp < 12) {
    shrink_registers<48>();
    run_scores(shared, p, turns, warp & 3);
  } else {
    shrink_registers<48>();
    run_inverse(shared, p.inputs, turns, warp & 3);
  }
}

}  // namespace sennit::delta_rule::hopper
