// The grouped product on Hopper. A block stays on its multiprocessor and takes tiles of 128 x 256 by ticket, 64 values
// of the summed index at a time. The loaders run ahead into the next tile while the workers end this one.
//
// Every result is summed by one warpgroup in the order of that index, so its bits depend neither on which block takes
// it nor on the other rows.
#pragma once

#include "experts/hopper/loaders.cuh"
#include "experts/hopper/workers.cuh"

namespace sennit::experts::hopper {

using Up = Kind<kByTransposed, kGatherA, kUnit>;
using Down = Kind<kByTransposed, kGatherNone, kStore>;
using DownBackward = Kind<kByPlain, kGatherA, kUnitBackward>;
using UpBackward = Kind<kByPlain, kGatherNone, kStore>;
using DownGradient = Kind<kOverRows, kGatherA, kStore>;
using UpGradient = Kind<kOverRows, kGatherB, kStore>;
using DenseUp = Kind<kByTransposed, kGatherNone, kUnit, true>;
using DenseDownBackward = Kind<kByPlain, kGatherNone, kUnitBackward, true>;

template <class K, int DType>
SENNIT_DEVICE void grouped_product(const GroupedParams& p) {
  Shared& shared = fixed_shared_memory<Shared>();
  if (threadIdx.x < kStages) {
    mbarrier_init(shared.full[threadIdx.x], K::kGather == kGatherNone ? 1 : 1 + kLoaders);
    mbarrier_init(shared.empty[threadIdx.x], kWorkerWarps);
  }
  if (threadIdx.x < kWorkerWarps) mbarrier_init(shared.fetched[threadIdx.x], 1);
  fence_async_proxy();
  sync_block();
  const int warp = warp_index();
  if (warp >= kWorkerWarps) {
    shrink_registers<40>();
    Loader<K>{p, shared, warp - kWorkerWarps}.run();
  } else {
    grow_registers<232>();
    Worker<K, DType>{p, shared, warp}.run();
  }
}

}  // namespace sennit::experts::hopper
