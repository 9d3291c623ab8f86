// Attention's backward in one pass of five products. A block owns 128 keys, and visits the queries of their group.
//   P = exp(K Q^T - lse)      dV += P dO      dS = P (V dO^T - delta)      dK += dS Q      dQ += dS^T K
// Shared memory's bandwidth bounds mma.sync, so a warp takes 32 keys, for which it can hold dK or dV but not both. Four
// value warps find P and dV, and each hands P to a key warp, which turns it into dS in place. One step later the key
// warps find dQ from all of dS, and add it to fp32 sums in whatever order the blocks come.
#pragma once

#include "attention/portable/own.cuh"
#include "primitives/atomic.cuh"
#include "tiles/stored_block.cuh"

namespace sennit::attention::portable {

// Where the sums of dq keep a lane's first element of a row. Its i-th lies 32 i further on. So when a warp adds one
// element of each lane's, the eight rows fill one line.
SENNIT_DEVICE int64_t sum_index(uint32_t row) {
  return int64_t{row / kSumRows} * (kSumRows * kFusedSize) + (row % kSumRows * 4 + lane_index() % 4);
}

template <int Dtype>
class FusedPass {
  using T = Tiling<Dtype, kFusedSize, kFusedOwn / 16 * 100, kFusedStep / 16 * 100>;
  using Owned = Matrix<T, T::kOwn>;
  using Visited = Matrix<T, T::kStep>;

  static constexpr int kStepBarrier = 1, kFirstPairBarrier = 2;
  static constexpr int kHeldBlocks = T::kColumnBlocks / 2;
  // P is taken times 2^kLift, which keeps the small weights of a long row among fp16's normal numbers.
  static constexpr int kLift = 14;
  static constexpr float kUnlift = 1.0f / (1 << kLift);

  struct Stage {
    Visited q, d_o;
    float lse[T::kStep], delta[T::kStep];  // placed by column_slot()
  };

  // P, and then dS, by blocks of keys and of queries.
  using Weights = StoredBlock[T::kOwn / 16][T::kStepBlocks];

  struct Shared {
    Owned k, v;  // Warps hold the second half of each row in registers, and that of v makes room for the weights.
    Stage stages[2];
    Work work;

    SENNIT_DEVICE Weights& weights(int parity) { return reinterpret_cast<Weights*>(v.pieces[1])[parity]; }
  };
  static_assert(sizeof(Shared) <= kFusedBytes && 2 * sizeof(Weights) == sizeof(Owned) / 2);

 public:
  static SENNIT_DEVICE void run(const AttendBackwardParams& p) {
    const Work found = find_work<T::kOwn, true>(p.problem, p.order);
    if (found.rows.count == 0) return;
    FusedPass pass(p, set_aside(shared_memory<Shared>().work, found));
    warp_index() < T::kWarps ? pass.find_dv() : pass.find_dk();
  }

 private:
  SENNIT_DEVICE FusedPass(const AttendBackwardParams& params, const Work& own)
      : p(params),
        in(params.problem),
        shared(shared_memory<Shared>()),
        work(own),
        sight(sight_of<true>(in, work)),
        pair(warp_index() % T::kWarps),
        first_row(head_major(in, work.batch, {work.visited.first, work.head * in.group})) {}

  SENNIT_DEVICE bool exists(Step<T> step) const { return step.first >= sight.any.begin; }
  SENNIT_DEVICE int queries_in(Step<T> step) const { return sight.any.end - step.first; }
  SENNIT_DEVICE int row_of_step(Step<T> step) const { return first_row + step.member * in.queries + step.first; }

  SENNIT_DEVICE void load_own(Fragment& x, const Owned& own, int m, int k) const {
    const int lane = threadIdx.x % 32;
    load_matrices(x, own.address(16 * T::kRowBlocks * pair + lane % 16, lane / 16, 16 * m, 2 * k));
  }

  SENNIT_DEVICE void hold(const Owned& own) {
    sync_named(kStepBarrier, kFusedThreads);
#pragma unroll
    for (int i = 0; i < kHeldBlocks * T::kRowBlocks; ++i) {
      const int k = i / T::kRowBlocks, m = i % T::kRowBlocks;
      load_own(held[k][m], own, m, kHeldBlocks + k);
    }
  }

  // scores = own visited^T
  SENNIT_DEVICE void score(typename T::Scores& scores, const Owned& own, const Visited& visited) const {
    const int lane = threadIdx.x % 32;
    for_elements(scores, [](float& x, int, int, int) { x = 0.0f; });
#pragma unroll
    for (int k = T::kColumnBlocks - 1; k >= 0; --k) {
      Fragment x[T::kRowBlocks], y;
#pragma unroll
      for (int m = 0; m < T::kRowBlocks; ++m) {
        if (k < kHeldBlocks) load_own(x[m], own, m, k);
        for (int i = 0; i < 4 && k >= kHeldBlocks; ++i) x[m][i] = held[k - kHeldBlocks][m][i];
      }
#pragma unroll
      for (int n = 0; n < T::kStepBlocks; ++n) {
        load_matrices(y, visited.address(lane % 8 + lane / 16 * 8, lane / 8 % 2, 16 * n, 2 * k));
#pragma unroll
        for (int m = 0; m < T::kRowBlocks; ++m) multiply_halves<Dtype>(scores[m][n], x[m], y);
      }
    }
  }

  SENNIT_DEVICE void store_weights(int parity, const PackedWeights<T>& x) const {
#pragma unroll
    for (int i = 0; i < T::kRowBlocks * T::kStepBlocks; ++i) {
      const int m = i / T::kStepBlocks, n = i % T::kStepBlocks;
      store(shared.weights(parity)[T::kRowBlocks * pair + m][n], x[n][m]);
    }
  }

  // Adds a step's dS^T K to the sums. Each key warp takes its share of the columns.
  SENNIT_DEVICE void add_dq(Step<T> step, int parity) const {
    constexpr int kBlocks = T::kColumnBlocks / T::kWarps;
    const int first = kBlocks * pair;
    const int lane = threadIdx.x % 32;
    Block dq[T::kStepBlocks][kBlocks] = {};
#pragma unroll
    for (int k = 0; k < T::kOwn / 16; ++k) {
      Fragment x[T::kStepBlocks], y;
#pragma unroll
      for (int m = 0; m < T::kStepBlocks; ++m) load_transposed(x[m], shared.weights(parity)[k][m]);
#pragma unroll
      for (int n = 0; n < kBlocks; ++n) {
        load_matrices_transposed(y, shared.k.address(lane % 16, lane / 16, 0, 2 * (first + n)) + 16 * k * 128);
#pragma unroll
        for (int m = 0; m < T::kStepBlocks; ++m) multiply_halves<Dtype>(dq[m][n], x[m], y);
      }
    }
    float* sums = p.dq_sums + sum_index(row_of_step(step) + lane / 4) + 4 * 32 * first;
    auto add = [&](int rows) {
      for_elements(dq, [&](float x, int r, int block, int e) {
        if (8 * r < rows) atomic_add(sums + r * kSumRows * kFusedSize + 32 * (4 * block + own_column(e)), x);
      });
    };
    queries_in(step) >= T::kStep ? add(T::kStep) : add(queries_in(step) - lane / 4);
  }

  SENNIT_DEVICE void store_sums(void* gradient, int width, float factor) const {
#pragma unroll
    for (int r = 0; r < T::kLaneRows; ++r) {
      const int row = 16 * T::kRowBlocks * pair + 8 * r + lane_index() / 4;
      if (row < work.rows.count) store_row<Dtype>(gradient, key_index(p, work, row), width, sums, r, factor);
    }
  }

  // The value warps, which also make every copy.
  SENNIT_DEVICE void find_dv() {
    auto start_of = [&](const TokenRows& rows) {
      const cache::Place place = {work.batch, work.visited.first};
      return thread_start<T>(cache::row_address(rows, T::kElementBytes, place, work.head * in.group),
                             rows.token_stride);
    };
    const uint8_t *q_start = start_of(in.q), *d_o_start = start_of(p.d_o);
    RowStatistics fetched;
    auto start_stage = [&](Stage& stage, Step<T> step) {
      fetched = {kInfinity, 0.0f};
      if (!exists(step)) return;
      const int thread = thread_index();
      if (thread < min(queries_in(step), T::kStep)) fetched = p.statistics[row_of_step(step) + thread];
      step.copy(stage.q, in.q, q_start, in.key_size, sight.any.end);
      step.copy(stage.d_o, p.d_o, d_o_start, in.value_size, sight.any.end);
    };
    auto finish_stage = [&](Stage& stage) {
      if (const int thread = thread_index(), slot = column_slot(thread); thread < T::kStep) {
        stage.lse[slot] = fetched.lse - kLift, stage.delta[slot] = fetched.delta * kUnlift;
      }
      copy_wait<0>();
    };

    Step<T> step = Step<T>::start(sight.any);
    copy_own_rows<T, true>(shared.k, in.k, in.key_size, in, work);
    copy_own_rows<T, true>(shared.v, in.v, in.value_size, in, work);
    copy_commit();
    start_stage(shared.stages[0], step), finish_stage(shared.stages[0]);
    hold(shared.k);
    const int keys = work.rows.count;
#pragma unroll 1
    for (int parity = 0;; parity ^= 1) {
      sync_named(kStepBarrier, kFusedThreads);
      if (!exists(step)) break;
      const Stage& stage = shared.stages[parity];
      start_stage(shared.stages[parity ^ 1], step.next(in.group));
      typename T::Scores scores;
      score(scores, shared.k, stage.q);
      mask_scores<T, true>(scores, in, work, sight, step.first);
      // The weight of a key that does not exist could be infinite, and it would reach dQ.
      if (keys < T::kOwn) {
        for_elements(scores, [&](float& x, int r, int, int) { x = T::lane_row(r) < keys ? x : -kInfinity; });
      }
      for_elements(scores, [&](float& x, int, int block, int e) {
        x = weight_of<kLift>(x, in.outer, load_columns(stage.lse, block).at[own_column(e)]);
      });
      PackedWeights<T> P;
      pack_weights<T>(P, scores);
      store_weights(parity, P);
      arrive_named(kFirstPairBarrier + pair, 64);
      add_packed(sums, P, stage.d_o, in.value_size);
      finish_stage(shared.stages[parity ^ 1]);
      step = step.next(in.group);
    }
    store_sums(p.dv, in.value_size, kUnlift);
  }

  // The key warps.
  SENNIT_DEVICE void find_dk() {
    Step<T> step = Step<T>::start(sight.any), before = {-1, 0};
    hold(shared.v);
#pragma unroll 1
    for (int parity = 0;; parity ^= 1) {
      sync_named(kStepBarrier, kFusedThreads);
      if (before.first >= 0) add_dq(before, parity ^ 1);
      if (!exists(step)) break;
      const Stage& stage = shared.stages[parity];
      typename T::Scores slopes;
      score(slopes, shared.v, stage.d_o);
      for_elements(slopes, [&](float& x, int, int block, int e) {
        x = fmaf(x, kUnlift, -load_columns(stage.delta, block).at[own_column(e)]);
      });
      sync_named(kFirstPairBarrier + pair, 64);
      PackedWeights<T> x;
#pragma unroll
      for (int i = 0; i < T::kRowBlocks * T::kStepBlocks; ++i) {
        const int m = i / T::kStepBlocks, n = i % T::kStepBlocks;
        load(x[n][m], shared.weights(parity)[T::kRowBlocks * pair + m][n]);
      }
      for_elements(slopes, [&](float& slope, int r, int block, int e) {
        const uint32_t both = x[block][r / 2][e / 2];
        slope *= Dtype == kBFloat16 ? (e % 2 ? high_bf16(both) : low_bf16(both))
                                    : (e % 2 ? high_fp16(both) : low_fp16(both));
      });
      pack_weights<T>(x, slopes);
      sync_warp();
      store_weights(parity, x);
      add_packed(sums, x, stage.q, in.key_size);
      before = step, step = step.next(in.group);
    }
    store_sums(p.dk, in.key_size, p.scale);
  }

  const AttendBackwardParams& p;
  const PortableAttention& in;
  Shared& shared;
  const Work& work;
  const Sight sight;
  const int pair;       // of a value warp and a key warp
  const int first_row;  // of the visited queries, in [B, H, Tq]
  Fragment held[kHeldBlocks][T::kRowBlocks];
  typename T::Sums sums = {};
};

// Turns the sums into dq. A warp takes kSumRows rows.
template <int Dtype>
SENNIT_DEVICE void round_dq(const AttendBackwardParams& p) {
  const PortableAttention& in = p.problem;
  const uint32_t row = blockIdx.x * (kRoundThreads / 4) + threadIdx.x / 4, heads = in.key_heads * in.group;
  const uint32_t of_head = row / in.queries, batch = of_head / heads;
  if (batch >= (in.query_offsets ? 1 : in.sequences)) return;
  const float* sums = p.dq_sums + sum_index(row);
  Block dq[1][kFusedSize / 16];
  for_elements(dq, [&](float& x, int, int block, int e) { x = sums[32 * (4 * block + own_column(e))]; });
  const int64_t index = query_index(p, batch, {int(row % in.queries), int(of_head % heads)});
  store_row<Dtype>(p.dq, index, in.key_size, dq, 0, p.scale);
}

}  // namespace sennit::attention::portable
