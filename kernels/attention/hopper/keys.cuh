// dK and dV at head sizes up to 128. A block keeps 128 keys and walks the queries of every head in their group. Each
// worker owns 64 keys, so the scores are transposed:
//   S = K Q^T      dP = V dO^T      dV += P dO      dK += dS Q
// The fused pass also adds dQ = dS^T K to sums in global memory. dS then goes through shared memory, and each worker
// takes half of the product.
#pragma once

#include "attention/hopper/gradients.cuh"

namespace sennit::attention::hopper {

template <Format F, int Size, int Step, int FirstStages, int SecondStages, bool Fused, int Held>
struct Keys : Tiling<F, kKeys, Size, Size, kKeyRows, Step, FirstStages, SecondStages> {
  static constexpr bool kFused = Fused;
  static constexpr int kHeld = Held, kPartReaders = Fused ? 8 : 4;
};

// A warp's 16 x 64 of dQ, as its lanes hold it.
struct WarpSums {
  Vector<float, 4> quads[8][32];
};

template <class T>
struct KeyShared {
  typename T::KeptFirst kept_first;
  typename T::KeptSecond kept_second;
  typename T::First first;
  typename T::Second second;
  Buffers<Strip<T::kFormat, kKeyRows, T::kStep>, T::kFused ? 2 : 1> d_scores;
  WarpSums d_queries[T::kFused ? 8 : 1];
  alignas(16) Buffers<float[T::kStep], T::kFirstStages> shifts;
  Buffers<float[T::kStep], T::kSecondStages> deltas;
  Control<T> control;
};

template <class T, bool Bounds>
struct KeyWorker {
  static constexpr int kBlocks = T::kBlocks, kSizeBlocks = T::kKeySize / 16;
  static constexpr int kSumSize = T::KeptFirst::kPanels * kPanelColumns;
  static constexpr int kScoresReady = 3;  // a named barrier
  KeyShared<T>& shared;
  const PassParams& p;
  const int warp;
  uint32_t n = 0, loads = 0;

  // The second worker's turn tells it that the first has shared its dS. The first needs a barrier of its own.
  SENNIT_DEVICE void share(const Fragment (&d_scores)[kBlocks]) {
    const int lane = lane_index();
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) store_matrices(shared.d_scores[n].block(lane, warp, b), d_scores[b]);
    fence_async_proxy();
    if (warp >= 4) arrive_named(kScoresReady, 256);
  }

  SENNIT_DEVICE void multiply_keys(Block (&d_queries)[4]) {
    if (warp < 4) sync_named(kScoresReady, 256);
    const int half = warp / 4, by_columns = kSumSize == 128;
    product<kAssign, kKeyRows / 16>(d_queries, shared.d_scores[n].over_rows(by_columns ? 0 : half),
                                    shared.kept_first.over_rows(by_columns ? half : 0));
  }

  SENNIT_DEVICE void add_to_sums(const Block (&d_queries)[4], int padded_row) {
    WarpSums& own = shared.d_queries[warp];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float* quad = &d_queries[i / 2][i % 2 * 4];
      own.quads[i][threadIdx.x % 32] = {quad[0], quad[1], quad[2], quad[3]};
    }
    fence_async_proxy();
    const int columns = T::kKeySize == 96 ? min(p.results[0].size - warp / 4 * 64, 64) : 64;
    if (!elect_lane() || columns <= 0) return;
    bulk_add(p.dq_sums + int64_t(padded_row) * kSumSize + warp * (sizeof own / 4), shared_address(&own),
             columns * (sizeof own / 64));
    store_commit();
  }

  SENNIT_DEVICE void walk(Block (&d_keys)[kSizeBlocks], Block (&d_values)[kSizeBlocks], const Work& work, int tiles) {
    Control<T>& control = shared.control;
    const Turns<2> turns{warp / 4};
    const int padded = shuffle(work.padded, 0);
    Mask<T::kStep, T::kKept> mask;
    mask.start(work, warp);
    KeptRows<T::kHeld> keys, values;
    control.kept[turns.worker].wait_full(loads);
    keys.load(shared.kept_first, warp);
    values.load(shared.kept_second, warp);
#pragma unroll 1
    for (int head = 0; tiles > 0; ++n) {
      Block scores[kBlocks], slopes[kBlocks];
      control.first.wait_full(n);
      control.second.wait_full(n);
      turns.take();
      begin_products();
      keys.multiply(scores, shared.kept_first, turns.worker, shared.first[n]);
      values.multiply(slopes, shared.kept_second, turns.worker, shared.second[n]);
      turns.pass();

      Fragment weights[kBlocks], d_scores[kBlocks];
      const ColumnValues shifts{shared.shifts[n]}, deltas{shared.deltas[n]};
      differentiate<Bounds>(scores, slopes, p, control, n, mask, work, warp, shifts, deltas, [&] {
        if (!T::kFused && tiles == 1 && head + 1 == p.batch.group) control.kept[turns.worker].release(loads);
      });
      round_to<T::kFormat>(weights, scores);
      round_to<T::kFormat>(d_scores, slopes);
      if constexpr (T::kFused) share(d_scores);

      Block d_queries[4];
      turns.take();
      begin_products(d_keys, d_values, weights, d_scores);
      product<kAdd>(d_values, weights, shared.second[n].over_rows());
      product<kAdd>(d_keys, d_scores, shared.first[n].over_rows());
      if constexpr (T::kFused) multiply_keys(d_queries);
      wgmma_commit();
      turns.pass();
      if (T::kFused && elect_lane()) store_wait<0>();
      end_products(d_keys, d_values, weights, d_scores);
      control.first.release(n);
      control.second.release(n);
      if constexpr (T::kFused) {
        pin(d_queries);
        add_to_sums(d_queries, padded + head * p.batch.padded_queries + mask.column);
      }
      if (++head == p.batch.group) head = 0, --tiles, mask.advance();
    }
    if (T::kFused) control.kept[0].release(loads), control.kept[1].release(loads);
    ++loads;
  }

  SENNIT_DEVICE void run() {
    Turns<2>{warp / 4}.start();
    for (uint32_t item = 0;; ++item) {
      const int tiles = shared.control.wait_item(item);
      if (tiles < 0) break;
      const Work& work = shared.control.work[item];
      Block d_keys[kSizeBlocks], d_values[kSizeBlocks];
      clear(d_keys);
      clear(d_values);
      if (tiles > 0) walk(d_keys, d_values, work, tiles);
      write_gradient<T::kFormat>(p, 0, work, warp, d_keys);
      write_gradient<T::kFormat>(p, 1, work, warp, d_values);
      shared.control.items.release(item);
    }
    if (T::kFused && elect_lane()) store_wait<0>();
  }
};

template <class T>
SENNIT_DEVICE void keys(const PassParams& p) {
  run_backward<T, KeyShared<T>, KeyWorker>(p);
}

}  // namespace sennit::attention::hopper
