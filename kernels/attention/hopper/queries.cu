// dQ in a pass of its own, so that its sums have one order. A block keeps 128 queries and walks their keys. Each worker
// owns 64 queries:
//   S = Q K^T      dP = dO V^T      dQ += dS K
#include "attention/hopper/gradients.cuh"

namespace sennit::attention::hopper {

template <Format F, int KeySize, int ValueSize, int Step, int KeyStages, int ValueStages>
using Queries = Tiling<F, kQueries, KeySize, ValueSize, kQueryRows, Step, KeyStages, ValueStages>;

template <class T>
struct QueryShared {
  typename T::KeptFirst kept_first;
  typename T::KeptSecond kept_second;
  typename T::First first;
  typename T::Second second;
  Control<T> control;
};

template <class T, bool Bounds>
struct QueryWorker {
  QueryShared<T>& shared;
  const PassParams& p;
  const int warp;
  uint32_t n = 0, loads = 0;

  SENNIT_DEVICE void walk(Block (&d_queries)[T::kKeySize / 16], const Work& work, int tiles) {
    Control<T>& control = shared.control;
    const Turns<2> turns{warp / 4};
    const RowValues shifts(p.shifts, work.padded + work.first_row + 16 * warp);
    const RowValues deltas(p.deltas, work.padded + work.first_row + 16 * warp);
    Mask<T::kStep, T::kKept> mask;
    mask.start(work, warp);
    control.kept[turns.worker].wait_full(loads);
#pragma unroll 1
    for (; tiles > 0; --tiles, ++n, mask.advance()) {
      Block scores[T::kBlocks], slopes[T::kBlocks];
      control.first.wait_full(n);
      if (T::kSecondStages > 1) control.second.wait_full(n);
      turns.take();
      begin_products();
      multiply_rows(scores, shared.kept_first, turns.worker, shared.first[n]);
      if (T::kSecondStages == 1) control.second.wait_full(n), wgmma_fence();
      multiply_rows(slopes, shared.kept_second, turns.worker, shared.second[n]);
      turns.pass();

      Fragment d_scores[T::kBlocks];
      differentiate<Bounds>(scores, slopes, p, control, n, mask, work, warp, shifts, deltas, [&] {
        control.second.release(n);
        if (tiles == 1) control.kept[turns.worker].release(loads);
      });
      round_to<T::kFormat>(d_scores, slopes);

      begin_products(d_queries, d_scores);
      product<kAdd>(d_queries, d_scores, shared.first[n].over_rows());
      wgmma_commit();
      end_products(d_queries, d_scores);
      control.first.release(n);
    }
    ++loads;
  }

  SENNIT_DEVICE void run() {
    Turns<2>{warp / 4}.start();
    for (uint32_t item = 0;; ++item) {
      const int tiles = shared.control.wait_item(item);
      if (tiles < 0) return;
      const Work& work = shared.control.work[item];
      Block d_queries[T::kKeySize / 16];
      clear(d_queries);
      if (tiles > 0) walk(d_queries, work, tiles);
      write_result<T::kFormat>(p.results[0], work, warp, d_queries, {p.scale, p.scale});
      shared.control.items.release(item);
    }
  }
};

template <class T>
SENNIT_DEVICE void queries(const PassParams& p) {
  run_backward<T, QueryShared<T>, QueryWorker>(p);
}

template <Format F>
using Queries64 = Queries<F, 64, 64, kQueryStep, 4, 4>;
template <Format F>
using Queries96 = Queries<F, 96, 96, kQueryStep, 2, 2>;
template <Format F>
using Queries128 = Queries<F, 128, 128, kQueryStep, 2, 2>;
template <Format F>
using Queries192 = Queries<F, 192, 128, kQueryStep192, 2, 2>;
template <Format F>
using Queries256 = Queries<F, 256, 256, kQueryStep256, 2, 1>;

SENNIT_KERNEL(kTwoWorkers, 1) attention_queries_64_bf16(SENNIT_PARAMS(PassParams) p) { queries<Queries64<kBf16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_queries_64_fp16(SENNIT_PARAMS(PassParams) p) { queries<Queries64<kFp16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_queries_96_bf16(SENNIT_PARAMS(PassParams) p) { queries<Queries96<kBf16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_queries_96_fp16(SENNIT_PARAMS(PassParams) p) { queries<Queries96<kFp16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_queries_128_bf16(SENNIT_PARAMS(PassParams) p) { queries<Queries128<kBf16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_queries_128_fp16(SENNIT_PARAMS(PassParams) p) { queries<Queries128<kFp16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_queries_192_bf16(SENNIT_PARAMS(PassParams) p) { queries<Queries192<kBf16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_queries_192_fp16(SENNIT_PARAMS(PassParams) p) { queries<Queries192<kFp16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_queries_256_bf16(SENNIT_PARAMS(PassParams) p) { queries<Queries256<kBf16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_queries_256_fp16(SENNIT_PARAMS(PassParams) p) { queries<Queries256<kFp16>>(p); }

}  // namespace sennit::attention::hopper
