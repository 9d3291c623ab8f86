// dq, dk, dg and dbeta, from the states that the two scans saved. No chunk waits for another:
//   dP = dO E^T      dA = -dV E^T      dQ = dO S^T + dP W      dK = -dV S^T + dA W      dW = E Z^T + dP^T Q + dA^T K
// each term with its decay. A block visits the value heads of a key head in order, with dq and dk in registers. Each of
// its two warpgroups owns 64 of their channels. The first also finds dP, and the second dA. The products that read a
// head's tiles come first, so that the next head loads during all the rest.
#include "delta_rule/hopper/gdn/gradients_gates.cuh"

namespace sennit::delta_rule::hopper::gdn {

// A warp's 16 tokens in its warpgroup's channels.
using Part = Block[4];

struct Worker {
  GradientShared& shared;
  Tile &q, &k;
  int warp;

  SENNIT_DEVICE int half() const { return warp / 4; }
  SENNIT_DEVICE int slot(int row) const { return row_slot(warp % 4, row); }

  // The lane's shares of <x, d> in its two rows.
  SENNIT_DEVICE void dot_rows(float (&shares)[2], const Tile& x, const Part& d) const {
    shares[0] = shares[1] = 0.0f;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      Fragment own;
      load(own, x.panels[half()], warp % 4, c);
#pragma unroll
      for (int e = 0; e < 8; ++e) shares[own_row(e)] = fmaf(element(own, e), d[c][e], shares[own_row(e)]);
    }
  }

  SENNIT_DEVICE void clear_tails(int tokens, bool with_keys) const {
    if (tokens == kChunk) return;
    const auto clear = [=](Tile& tile) { clear_rows(tile, tokens, kChunk, thread_index(), kGradientThreads); };
    clear(shared.d_o), clear(shared.d_v);
    if (with_keys) clear(q), clear(k);
    fence_async_proxy();
    sync_block();
  }

  // q k^T or k k^T.
  SENNIT_DEVICE void find_scores(Fragment (&scores)[4]) const {
    Block sum[4];
    begin_products();
    product<kAssign, 8>(sum, over_columns(half() ? k : q), over_columns(k));
    wgmma_commit();
    end_products(sum);
    pack_all(scores, sum);
  }

  // The lane's share of <S, Z>.
  SENNIT_DEVICE float multiply_states() const {
    const auto *S = &shared.state[0].panels[0].pieces[0][0], *Z = &shared.d_state[0].panels[0].pieces[0][0];
    float sum = 0.0f;
#pragma unroll 2
    for (int i = 0; i < kStateSize / 8; i += kGradientThreads) {
      const auto left = S[i + thread_index()], right = Z[i + thread_index()];
#pragma unroll
      for (int e = 0; e < 8; ++e) sum = fmaf(element(left.at, e), element(right.at, e), sum);
    }
    return sum;
  }

  // Adds the paths through a state to dq or dk, and to `paths` their products with x.
  SENNIT_DEVICE void add_state_term(Part& d, float (&paths)[2], const Part& term, const Tile& x, const float* factors,
                                    float sign) const {
    const float rows[2] = {sign * factors[slot(0)], sign * factors[slot(1)]};
    dot_rows(paths, x, term);
#pragma unroll
    for (int i = 0; i < 32; ++i) d[i / 8][i % 8] = fmaf(term[i / 8][i % 8], rows[own_row(i)], d[i / 8][i % 8]);
  }

  // Turns dO E^T or dV E^T into the gradient of the scores, and sums the paths between the chunk's tokens. A path's two
  // ends get the same fp32 value, so that it cancels where it does not cross.
  SENNIT_DEVICE void write_square(float (&arriving)[2], const Block (&square)[4], const Fragment (&scores)[4],
                                  const ChunkFactors& factors, float scale) const {
    const Lag lag(warp % 4);
    float levels[2], norms[2], own[2] = {};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      levels[row] = factors.level[slot(row)];
      norms[row] = half() ? -factors.k_norm[slot(row)] : scale * factors.q_norm[slot(row)];
    }
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const auto column_levels = load_columns(factors.level, c), steps = load_columns(factors.step, c);
      float leaving[4] = {};
      Block gradient;
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const int row = own_row(e), column = own_column(e);
        const float decay = fast_exp2(levels[row] - column_levels.at[column]);
        const float weighted = lag(c, e) >= half() ? square[c][e] * norms[row] * decay : 0.0f;
        const float path = weighted * element(scores[c], e);
        const bool diagonal = e / 4 == row && lag(c, e) == 0;
        const float crossing = diagonal ? 0.0f : path;
        gradient[e] = weighted * steps.at[column];
        own[row] = diagonal ? path : own[row];
        leaving[column] += crossing;
        arriving[row] = fmaf(crossing, steps.at[column], arriving[row]);
      }
      Fragment packed;
      pack(packed, gradient);
      store(shared.squares[half()], warp % 4, c, packed);
      store_column_sums(shared.sums.leaving[warp], c, leaving);
    }
    if (half() == 0) store_row_sums(shared.sums.own, warp % 4, own);
  }

  // Adds one value head to dq and dk. It calls `tiles_free` as early as it can.
  template <class Free>
  SENNIT_DEVICE void add_head(Part& dq, Part& dk, const Fragment (&scores)[4], const ChunkFactors& factors, float scale,
                              Free tiles_free) const {
    const Tile& rows = half() ? shared.d_v : shared.d_o;
    const float through = sum_lanes<1, 32>(multiply_states());
    Block square[4];
    Part read, recalled, written;
    begin_products();
    product<kAssign, 8>(read, over_columns(shared.d_o), over_rows(shared.state[0].panels[half()]));
    product<kAssign, 8>(recalled, over_columns(shared.d_v), over_rows(shared.state[0].panels[half()]));
    product<kAssign, 4>(written, over_rows(shared.errors[0]), over_rows(shared.d_state[0].panels[half()]));
    product<kAdd, 4>(written, over_rows(shared.errors[1]), over_rows(shared.d_state[1].panels[half()]));
    product<kAssign, 4>(square, over_columns(rows.panels[0]), over_rows(shared.errors[0]));
    product<kAdd, 4>(square, over_columns(rows.panels[1]), over_rows(shared.errors[1]));
    wgmma_commit();
    end_products(read, recalled, written, square);
    sync_block();
    tiles_free();

    float by_q[2], by_k[2], by_w[2], arriving[2];
    add_state_term(dq, by_q, read, q, factors.q_read, 1.0f);
    add_state_term(dk, by_k, recalled, k, factors.k_read, -1.0f);
    add_state_term(dk, by_w, written, k, factors.write, 1.0f);
#pragma unroll
    for (int row = 0; row < 2; ++row)
      arriving[row] = by_q[row] * factors.q_read[slot(row)] - by_k[row] * factors.k_read[slot(row)];
    write_square(arriving, square, scores, factors, scale);
    store_row_sums(shared.sums.arriving[half()], warp % 4, arriving);
    store_row_sums(shared.sums.written[half()], warp % 4, by_w);
    if (lane_index() == 0) shared.sums.through[warp] = through;
    fence_async_proxy();
    sync_block();

    begin_products(dq, dk);
    product<kAdd, 4>(dq, over_columns(shared.squares[0]), over_rows(k.panels[half()]));
    product<kAdd, 4>(dk, over_columns(shared.squares[1]), over_rows(k.panels[half()]));
    product<kAdd, 4>(dk, over_rows(shared.squares[1]), over_rows(k.panels[half()]));
    product<kAdd, 4>(dk, over_rows(shared.squares[0]), over_rows(q.panels[half()]));
    wgmma_commit();
    end_products(dq, dk);
  }

  // The L2 norm's backward takes out of d its part along x, and the result replaces x.
  SENNIT_DEVICE void project(Tile& x, const Part& d, const float (&along)[2][kChunk], const float* norms,
                             bool normalize) const {
    float parts[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int at = slot(row);
      parts[row] = normalize ? -(along[0][at] + along[1][at]) * norms[at] * norms[at] : 0.0f;
    }
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      Fragment own;
      Block result;
      load(own, x.panels[half()], warp % 4, c);
#pragma unroll
      for (int e = 0; e < 8; ++e) result[e] = fmaf(element(own, e), parts[own_row(e)], d[c][e]);
      pack(own, result);
      store(x.panels[half()], warp % 4, c, own);
    }
  }

  SENNIT_DEVICE void send(const DenseRows& to, const Recurrence& in, const Task& task, const Tile& tile) const {
    const ChunkPlace& place = task.place;
    if (place.tokens < kChunk) {
      store_first_rows(to.data + dense_index(in, place, 0, in.key_heads, task.key_head) * kHeadSize,
                       in.key_heads * kHeadSize, tile, place.tokens, thread_index(), kGradientThreads);
    } else if (warp == 0 && elect_lane()) {
      store_tile(to.map, {place.batch, place.begin, task.key_head}, tile);
      store_commit();
    }
    sync_warp();
  }

  SENNIT_DEVICE void finish(const Part& dq, const Part& dk, const ChunkFactors& factors, const GdnGradientParams& p,
                            const Task& task) const {
    float shares[2];
    dot_rows(shares, q, dq);
    store_row_sums(shared.along[0][half()], warp % 4, shares);
    dot_rows(shares, k, dk);
    store_row_sums(shared.along[1][half()], warp % 4, shares);
    sync_block();
    project(q, dq, shared.along[0], factors.q_norm, p.inputs.normalize);
    project(k, dk, shared.along[1], factors.k_norm, p.inputs.normalize);
    fence_async_proxy();
    sync_block();
    send(p.dq, p.inputs, task, q);
    send(p.dk, p.inputs, task, k);
  }
};

SENNIT_KERNEL(kGradientThreads, 1) gdn_hopper_gradients(SENNIT_PARAMS(GdnGradientParams) p) {
  GradientShared& shared = fixed_shared_memory<GradientShared>();
  const int warp = warp_index() & 7, group = p.inputs.group;
  if (threadIdx.x == 0) {
    mbarrier_init(shared.loaded, 1);
    fence_async_proxy();
  }
  sync_block();
  if (warp == 0) load_step(shared, p, 0, 0, 0);

  int step = 0;
#pragma unroll 1
  for (int round = 0;; ++round) {
    const Task task(p, round);
    if (task.place.tokens == 0) break;
    const Worker worker{shared, shared.q[round % 2], shared.k[round % 2], warp};
    Part dq = {}, dk = {};
    Fragment scores[4] = {};
#pragma unroll 1
    for (int member = 0; member < group; ++member, ++step) {
      const ChunkFactors& factors = shared.factors[step % 2];
      mbarrier_wait(shared.loaded, step % 2);
      worker.clear_tails(task.place.tokens, member == 0);
      if (member == 0) worker.find_scores(scores);
      worker.add_head(dq, dk, scores, factors, p.inputs.scale, [&] {
        const bool last = member == group - 1;
        if (warp == 0) load_step(shared, p, round + last, last ? 0 : member + 1, step + 1);
      });
      if (warp == 1) write_gate_gradients(shared.sums, factors, p, task, member);
      sync_warp();
    }
    worker.finish(dq, dk, shared.factors[(step - 1) % 2], p, task);
  }
  store_wait<0>();
}

// Lists the chunks of a packed batch. A block takes one segment, and the batch's last one marks the unused entries.
SENNIT_KERNEL(kHelperThreads, 1) gdn_hopper_list(SENNIT_PARAMS(GdnListParams) p) {
  const Walk walk{p.segments[blockIdx.x], 0};
  if (walk.segment.pieces == 0) return;
  const int first = walk.segment.first_chunk;
  const int count = walk.segment.sequence == p.sequences - 1 && walk.last() ? p.chunks.count - first : walk.chunks();
  for (int i = threadIdx.x; i < count; i += kHelperThreads) {
    p.chunks.places[first + i] =
        i < walk.chunks() ? ChunkPlace{0, walk.place(i).token, walk.tokens_in(i)} : ChunkPlace{};
  }
}

// ddt_bias and dA_log of one head, over all chunks in a fixed order.
SENNIT_KERNEL(kHelperThreads, 1) gdn_hopper_sum_gates(SENNIT_PARAMS(GdnGateSumParams) p) {
  auto& warp_sums = shared_memory<float[2][kHelperThreads / 32]>();
  const int thread = threadIdx.x, head = blockIdx.x;
  float sums[2] = {};
  for (int64_t chunk = thread; chunk < p.chunks.count; chunk += kHelperThreads) {
    if (p.chunks.places && p.chunks.places[chunk].tokens == 0) break;
    for (int i = 0; i < 2; ++i) sums[i] += p.gate_sums[2 * (chunk * p.heads + head) + i];
  }
  for (int i = 0; i < 2; ++i) {
    const float sum = sum_lanes<1, 32>(sums[i]);
    if (lane_index() == 0) warp_sums[i][thread / 32] = sum;
  }
  sync_block();
  if (thread >= 2) return;
  float sum = 0.0f;
  for (const float share : warp_sums[thread]) sum += share;
  const DenseArray to = thread ? p.d_a_log : p.d_dt_bias;
  if (to.data) store_float(to.data, head, to.dtype, sum);
}

}  // namespace sennit::delta_rule::hopper::gdn
