// One token's convolution, gated delta rule and gated norm in batch-invariant mode, for heads of 128.
//
// It runs the training forward's chunk on the open chunk and the new token, and takes the newest row of o. The state is
// written only when the chunk is full. Block (key head, row) takes its value heads in turn. The products are that
// forward's, step by step, on mma.sync and without the blocks of 16 tokens that come after the newest.
#include "decoder/batch/rows.cuh"
#include "decoder/chain/norm.cuh"
#include "decoder/delta/columns.cuh"
#include "delta_rule/hopper/gdn/scan_squares.cuh"
#include "delta_rule/hopper/gdn/scan_steps.cuh"

namespace sennit::decoder {

namespace gdn = delta_rule::hopper::gdn;
using delta_rule::hopper::kHeadSize;

constexpr int kGateWarp = 6, kStepWarp = 7;

struct ReplayShared {
  gdn::Keys keys;
  Tile values;
  gdn::Squares squares;
  gdn::ChunkFactors factors;
  alignas(16) uint16_t out[kHeadSize];
};
static_assert(sizeof(ReplayShared) <= kReplaySharedBytes);

SENNIT_DEVICE uint16_t& element_of(Panel& panel, int row, int column) {
  return reinterpret_cast<uint16_t*>(panel.pieces[row][(column / kRun ^ row) % 8].at)[column % kRun];
}

struct Replay {
  const ReplayParams& replay;
  int slot, held;  // the tokens before the new one
  const DeltaStepParams& p = replay.step;
  ReplayShared& shared = shared_memory<ReplayShared>();
  const int warp = warp_index(), last = held / 16;  // the block of the new token

  SENNIT_DEVICE uint16_t* pooled(int input, int token, int column) const {
    const OpenRows& of = replay.open[input];
    return of.pool + slot * of.slot_pitch + token * of.width + column;
  }
  SENNIT_DEVICE int first_channel(int kind, int head) const { return (kind * p.key_heads + head) * kHeadSize; }

  SENNIT_DEVICE float* state(int head) const { return p.states + slot * p.slot_pitch + head * kHeadSize * kHeadSize; }

  // The old rows of k or v, and zeros after the new one. Of q only the new row matters.
  template <class Half>
  SENNIT_DEVICE void request_rows(int channel, int first, int present, Half half) const {
    const int piece = threadIdx.x % 16;
#pragma unroll 1
    for (int row = first + threadIdx.x / 16; row < 16 * (last + 1); row += kReplayThreads / 16) {
      const uint32_t target = shared_address(&half(piece / 8).pieces[row][(piece ^ row) % 8]);
      if (row != held) copy_async(target, pooled(0, row, channel + piece * kRun), row < present);
    }
  }

  // The new token's value of one channel goes to the pool and to its tile.
  SENNIT_DEVICE void convolve(Channel& taps, float newest, int channel, Panel& panel) const {
    const uint16_t bits = pack_bf16(silu(taps.advance(newest)).value, 0.0f);
    element_of(panel, held, channel % 64) = *pooled(0, held, channel) = bits;
    taps.store(p.filters, slot, channel, kBFloat16);
  }

  // x k^T for block `c` of the tokens, and x q^T for the last. `left` gives each 16 of x's channels.
  template <bool Queries, class Left>
  SENNIT_DEVICE void multiply_block(Block& with_k, Block& with_q, int c, Left left) const {
    fill(with_k, 0.0f);
    if (Queries) fill(with_q, 0.0f);
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      Fragment x, k, q;
      left(x, step);
      load_right(k, shared.keys.k(step / 4), c, step % 4);
      if (Queries) load_right(q, shared.keys.q(step / 4), c, step % 4);
      multiply(with_k, x, k);
      if (Queries) multiply(with_q, x, q);
    }
  }

  // The factors, P, T, q S in `o`, and V - Ks S in place of V. The first four warps are the forward's scores' group,
  // and the last four find T.
  SENNIT_DEVICE void prepare(const Fragment (&S)[8], Block& o) const {
    const auto own_keys = [&](Fragment& x, int step) { load(x, shared.keys.k(step / 4), warp, step % 4); };
    Block keys, queries, unused;
    copy_wait<0>();
    sync_block();
    if (warp <= last) {
      multiply_block<true>(keys, queries, last, own_keys);
      float q_norms[2] = {}, k_norms[2];
      diagonal(k_norms, keys);
      if (warp < last) multiply_block<false>(o, unused, warp, own_keys), diagonal(k_norms, o);
      if (warp == last) gdn::sum_squares(q_norms, shared.keys, warp);
#pragma unroll
      for (int row = 0; row < 2; ++row)
        q_norms[row] = delta_rule::inverse_norm(q_norms[row]), k_norms[row] = delta_rule::inverse_norm(k_norms[row]);
      gdn::write_factors<gdn::kForward>(shared.factors, q_norms, k_norms, replay.scale, warp);
    }
    sync_block();
    if (warp <= last) {
      float levels[2], steps[2];
      load_row_values(levels, shared.factors.level, warp), load_row_values(steps, shared.factors.step, warp);
      const gdn::Strip strip(warp);
#pragma unroll 1
      for (int c = last; c >= warp; --c) {
        Block weights;
        if (c < last) multiply_block<false>(keys, unused, c, own_keys);
        gdn::find_weights(weights, shared.factors, levels, steps, strip, c);
        gdn::store_weighted(shared.squares.inverse, keys, strip.columns(shared.factors.k_norm, c), -1.0f, weights,
                            strip, c);
        if (c == last)
          gdn::store_weighted(shared.squares.scores, queries, strip.columns(shared.factors.q_norm, c), replay.scale,
                              weights, strip, c);
      }
    }
    if (warp < 4) arrive_named(gdn::kScoresBarrier, kReplayThreads);
    const auto state = [&](Fragment& x, int step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) x[i] = S[step][i];
    };
#pragma unroll 1
    for (int c = 0; c <= last; ++c) {
      Fragment v, rest;
      load_transposed(v, shared.values, c, warp);
      c == last ? multiply_block<true>(keys, o, c, state) : multiply_block<false>(keys, unused, c, state);
      gdn::pack_rest(rest, v, keys, shared.factors, c);
      store_transposed(shared.values, c, warp, rest);
    }
    if (warp >= 4) {
      sync_named(gdn::kScoresBarrier, kReplayThreads);
      delta_rule::hopper::invert(shared.squares.inverse, warp - 4, gdn::kDiagonalBarrier, gdn::kInverseBarrier);
    }
    sync_block();
  }

  // E, and from q S the new token's o. The blocks of E after the last mean nothing.
  SENNIT_DEVICE void find_output(Block (&errors)[4], Block& o) const {
    Fragment rest[4], P[4], x;
#pragma unroll
    for (int c = 0; c < 4; ++c) load_transposed(rest[c], shared.values, min(c, last), warp), fill(errors[c], 0.0f);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int j = i / 4, c = i % 4;
      if (j <= c) load_right(x, shared.squares.inverse, c, j), multiply(errors[c], rest[j], x);
    }
#pragma unroll
    for (int c = 0; c < 4; ++c) load_right(P[c], shared.squares.scores, last, c);
    gdn::weigh_tokens(o, o, shared.factors.q_read, last);
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      if (c <= last) pack(x, errors[c]), multiply(o, x, P[c]);
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      if (column_of(e) == held % 16) shared.out[16 * warp + row_of(e)] = pack_bf16(o[e], 0.0f);
    }
  }

  SENNIT_DEVICE void close(const Block (&errors)[4], int head) const {
    Fragment written[4], k;
#pragma unroll
    for (int c = 0; c < 4; ++c) gdn::pack_weighted(written[c], errors[c], shared.factors.write, c);
    Block S[8];
    delta_rule::hopper::load_state(S, {state(head), true}, warp);
    delta_rule::hopper::scale_state(S, shared.factors.decay, shared.factors.decay);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int c = i / 8, keys = i % 8;
      load_right_transposed(k, shared.keys.k(keys / 4), c, keys % 4), multiply(S[keys], written[c], k);
    }
    delta_rule::hopper::store_state({state(head), true}, warp, S);
  }

  // The last two warps have a head's a and b, two tokens to a lane.
  SENNIT_DEVICE void write_gates(const uint16_t (&old)[2], float newest, int head, float rate, float dt_bias) const {
    const int token = 2 * lane_index();
    if (lane_index() == 0) *pooled(warp == kGateWarp ? 1 : 2, held, head) = pack_bf16(newest, 0.0f);
    delta_rule::Gate gates[2] = {};
    float steps[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float raw = token + i == held ? newest : low_bf16(old[i]);
      if (token + i > held) continue;
      if (warp == kGateWarp) gates[i] = delta_rule::unbounded_gate(raw + dt_bias, rate);
      if (warp == kStepWarp) steps[i] = delta_rule::activate_beta(raw, 1.0f).value;
    }
    if (warp == kGateWarp) gdn::sum_levels(shared.factors, gates);
    if (warp == kStepWarp) write_floats(shared.factors.step + column_slot(token), steps);
  }

  // The state in bf16, with values as rows. It is read in whole lines, and turned in the place of the squares.
  SENNIT_DEVICE void read_state(Fragment (&S)[8], int head) const {
    constexpr int kWarps = kReplayThreads / 32, kRows = 64 / kWarps;
    Tile& turning = reinterpret_cast<Tile&>(shared.squares);
    const int column = 4 * lane_index();
    float rows[2 * kRows][4];
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) read_floats(rows[i], state(head) + (i * kWarps + warp) * kHeadSize + column);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half) sync_block();
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        store_run(&element_of(turning.panels[column / 64], i * kWarps + warp, column % 64), 0, kBFloat16,
                  rows[half * kRows + i]);
      sync_block();
#pragma unroll
      for (int i = 0; i < 4; ++i) load_transposed(S[4 * half + i], turning, i, warp);
    }
  }

  // The block's next state, or after its last the first of a block that starts about when this one ends.
  SENNIT_DEVICE void prefetch_next(int index) const {
    constexpr int kState = kHeadSize * kHeadSize;
    if (index + 1 < p.group) return bulk_prefetch(state(blockIdx.x * p.group + index + 1), 4 * kState);
    const unsigned block = blockIdx.y * gridDim.x + blockIdx.x + replay.ahead, row = block / gridDim.x;
    const int other = row < gridDim.y ? p.slots[row] : -1;
    if (other >= 0) bulk_prefetch(p.states + other * p.slot_pitch + block % gridDim.x * p.group * kState, 4 * kState);
  }

  SENNIT_DEVICE void run() const {
    const int thread = threadIdx.x, own = thread % kHeadSize, kind = thread / kHeadSize, key_head = blockIdx.x;
    const bool has_value = kind == 0;
    // All that the first head needs from memory is asked for at once. Its loads then wait for each other only in L2.
    if (thread == 0) bulk_prefetch(state(key_head * p.group), 4 * kHeadSize * kHeadSize);
    if (thread < 6 * (p.filters.taps - 1)) {
      const int kind = thread / 2 % 3,
                channel = first_channel(kind, kind < 2 ? key_head : key_head * p.group) + thread % 2 * 64;
      prefetch_line(static_cast<uint16_t*>(p.filters.history) +
                    Channel::index_of(p.filters, slot, channel, 1 + thread / 6));
    }
    request_rows(first_channel(1, key_head), 0, held, [&](int half) -> Panel& { return shared.keys.k(half); });
    request_rows(0, 16 * last, 0, [&](int half) -> Panel& { return shared.keys.q(half); });
    const float w = p.norm.offset + load_or_zero(p.norm.weight, own);
#pragma unroll 1
    for (int index = 0; index < p.group; ++index) {
      const int head = key_head * p.group + index, channel = first_channel(2, head);
      request_rows(channel, 0, held, [&](int half) -> Panel& { return shared.values.panels[half]; });
      copy_commit();
      uint16_t old[2] = {};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int token = 2 * lane_index() + i;
        if (warp >= kGateWarp && token < held) old[i] = *pooled(warp == kGateWarp ? 1 : 2, token, head);
      }
      Channel value_taps(p.filters, slot, channel + own, has_value, kBFloat16);
      Channel key_taps(p.filters, slot, first_channel(kind, key_head) + own, index == 0, kBFloat16);
      const float rate = fast_exp(load_or_zero(p.a_log, head)), dt_bias = load_or_zero(p.dt_bias, head);
      Fragment S[8];
      read_state(S, head);
      if (thread == 0) prefetch_next(index);

      Overlapped::wait();
      const float key = load_column(p.inputs[kind], own, kBFloat16),
                  z = load_column(p.z, index * kHeadSize + own, kBFloat16);
      const float value = load_column(p.inputs[2], index * kHeadSize + own, kBFloat16);
      const float gate = load_column(warp == kGateWarp ? p.a : p.b, index, kBFloat16);
      if (index == 0)
        convolve(key_taps, key, first_channel(kind, key_head) + own, shared.keys.halves[own / 64].panels[kind]);
      if (has_value) convolve(value_taps, value, channel + own, shared.values.panels[own / 64]);
      if (warp >= kGateWarp) write_gates(old, gate, head, rate, dt_bias);
      Block o, sums[4];
      prepare(S, o);
      find_output(sums, o);
      if (held == kOpenTokens - 1) close(sums, head);
      sync_block();
      if (!has_value) continue;
      NormShare share({}, thread % 8, 8, kHeadSize);
      share.load(shared.out);
      const float r = inverse_rms(share.squares(8), kHeadSize, p.norm.eps);
      const int64_t at = (int64_t{blockIdx.y} * p.key_heads * p.group + head) * kHeadSize + own;
      store_float(p.out, at, kBFloat16, fmaf(low_bf16(shared.out[own]) * r, w, 0.0f) * silu(z).value);
    }
  }
};

SENNIT_KERNEL(kReplayThreads, 2) decoder_hopper_replay(SENNIT_PARAMS(ReplayParams) p) {
  Overlapped::release();
  const int row = blockIdx.y, slot = p.step.slots[row], width = p.step.group * kHeadSize;
  if (slot >= 0) return Replay{p, slot, (p.lengths[row] - p.starts[row]) % kOpenTokens}.run();
  Overlapped::wait();
  for (int i = threadIdx.x; i < width; i += kReplayThreads)
    store_float(p.step.out, (int64_t{row} * gridDim.x + blockIdx.x) * width + i, kBFloat16, 0.0f);
}

}  // namespace sennit::decoder
