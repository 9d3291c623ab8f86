// dQ += dS K from the stored tiles of dS, at head size 256. A block takes 128 queries and walks their keys
// from the last. Each worker owns 64 queries.
#include "attention/hopper/feed.cuh"
#include "attention/hopper/stored.cuh"

namespace sennit::attention::hopper {

constexpr int kStages = 4;

template <Format F>
struct Stored : Tiling<F, kQueries, 256, kQueryRows, kQueryRows, kKeyRowsWide, kStages, kStages> {
  static constexpr bool kKeeps = false;
};

// An item's first tile of keys lies after the first worker's queries.
template <class T>
struct StoredShared {
  typename T::First first;
  typename T::Second second;  // a panel for each worker
  Control<T> control;

  SENNIT_DEVICE void load_second(const PassParams& p, const Work& work, uint32_t& n) {
#pragma unroll 1
    for (int tile = 1; tile <= work.tiles; ++tile, ++n) {
      Mbarrier& full = control.second.wait_empty(n);
      if (!elect_lane()) continue;
      mbarrier_arrive_expecting(full, min(tile, 2) * sizeof(Panel));
      for (int worker = tile == 1; worker < 2; ++worker) {
        const int query = work.first_row + kPartRows * worker, key = work.end - tile * T::kStep;
        bulk_load(second[n].address(worker, 0), stored_tile(p, work.launch_head, query, key), sizeof(Panel), full);
      }
    }
  }
};

template <class T>
SENNIT_DEVICE void add_products(StoredShared<T>& shared, const PassParams& p, int warp) {
  Control<T>& control = shared.control;
  const auto wait = [&](uint32_t n) { control.first.wait_full(n), control.second.wait_full(n); };
  const auto release = [&](uint32_t n) { control.first.release(n), control.second.release(n); };
  for (uint32_t item = 0, n = 0;; ++item) {
    const int tiles = control.wait_item(item);
    if (tiles < 0) return;
    const uint32_t end = n + tiles;
    if (warp < 4) wait(n), release(n++);
    Block d_queries[T::kKeySize / 16];
    clear(d_queries);
    pin(d_queries);
    const uint32_t first = n;
#pragma unroll 1
    for (; n != end; ++n) {
      wait(n);
      begin_products();
      product<kAdd, T::kBlocks>(d_queries, shared.second[n].over_rows(warp / 4), shared.first[n].over_rows());
      wgmma_commit();
      wgmma_wait<1>();
      if (n != first) release(n - 1);
    }
    end_products(d_queries);
    if (n != first) release(n - 1);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = warp / 4 * kPartRows + stored_query(warp % 4 * 16 + row_of(2 * r));
      write_row<T::kFormat>(p.results[0], control.work[item], row, d_queries, r, p.scale);
    }
    control.items.release(item);
  }
}

template <Format F>
SENNIT_DEVICE void stored(const PassParams& p) {
  using T = Stored<F>;
  await_inputs(p);
  run_block<T, StoredShared<T>>(p, [&](auto& shared, int warp) { add_products(shared, p, warp); });
}

SENNIT_KERNEL(kTwoWorkers, 1) attention_stored_bf16(SENNIT_PARAMS(PassParams) p) { stored<kBf16>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_stored_fp16(SENNIT_PARAMS(PassParams) p) { stored<kFp16>(p); }

}  // namespace sennit::attention::hopper
