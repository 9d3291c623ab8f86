// A stable counting sort of the pairs by expert, without atomics. Each block has a run of pairs, which it reads in
// pieces, and each thread looks through them for one expert. A single block needs no counts from others.
#include "experts/params.cuh"
#include "faults/checks.cuh"
#include "primitives/barrier.cuh"
#include "tiles/lanes.cuh"

namespace sennit::experts {
namespace {

struct Shared {
  Vector<int32_t, 4> experts[kSortPiece / 4];
  int32_t places[kSortPiece];
  int64_t warp_sums[kSortThreads / 32];
};

// Calls visit(place in the piece) for each of the block's pairs that names `expert`, and after each piece
// finish(pair, its index, place in the piece) for all.
template <class Visit, class Finish>
SENNIT_DEVICE void for_pairs(const SortParams& p, int expert, Visit visit, Finish finish) {
  Shared& shared = shared_memory<Shared>();
  const int first = blockIdx.x * p.share, end = first + min(p.share, p.pairs - first);
  for (int start = first; start < end; start += kSortPiece) {
    const int count = min(kSortPiece, end - start);
    int64_t own[kSortPiece / kSortThreads];
#pragma unroll
    for (int j = 0; j < kSortPiece / kSortThreads; ++j) {
      const int i = threadIdx.x + j * kSortThreads;
      own[j] = i < count ? load_index(p.index.data, start + i, p.index.dtype) : -1;
      shared.experts[i / 4].at[i % 4] = own[j] >= 0 && own[j] < p.schedule.experts ? static_cast<int>(own[j]) : -1;
    }
    sync_block();
#pragma unroll 4
    for (int i = 0; i < count; i += 4) {
      const Vector<int32_t, 4> named = shared.experts[i / 4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (named.at[j] == expert) visit(i + j);
      }
    }
    sync_block();
#pragma unroll
    for (int j = 0; j < kSortPiece / kSortThreads; ++j) {
      const int i = threadIdx.x + j * kSortThreads;
      if (i < count) finish(start + i, own[j], i);
    }
  }
}

SENNIT_DEVICE int count_pairs(const SortParams& p, int expert) {
  int count = 0;
  for_pairs(p, expert, [&](int) { ++count; }, [](int, int64_t, int) {});
  return count;
}

// The sum of x over the earlier threads and earlier calls, whose total is `carried`.
SENNIT_DEVICE int64_t sum_before_thread(int64_t x, int64_t& carried) {
  Shared& shared = shared_memory<Shared>();
  int64_t before = sum_before_lane(x);
  if (lane_index() == 31) shared.warp_sums[threadIdx.x / 32] = before + x;
  sync_block();
  before += carried;
#pragma unroll
  for (uint32_t warp = 0; warp < kSortThreads / 32; ++warp) {
    if (warp < threadIdx.x / 32) before += shared.warp_sums[warp];
    carried += shared.warp_sums[warp];
  }
  sync_block();
  return before;
}

}  // namespace

SENNIT_KERNEL(kSortThreads, 1) experts_count(SENNIT_PARAMS(SortParams) p) {
  for (int base = 0; base < p.schedule.experts; base += kSortThreads) {
    const int expert = base + threadIdx.x, count = count_pairs(p, expert);
    if (expert < p.schedule.experts) p.counts[blockIdx.x * p.schedule.experts + expert] = count;
  }
}

SENNIT_KERNEL(kSortThreads, 1) experts_place(SENNIT_PARAMS(SortParams) p) {
  const Schedule& schedule = p.schedule;
  Shared& shared = shared_memory<Shared>();
  if (blockIdx.x == 0 && threadIdx.x < kTicketCounters) p.tickets[threadIdx.x] = 0;
  int64_t carried = 0;  // tiles in the upper half, and rows in the lower
  for (int base = 0; base < schedule.experts; base += kSortThreads) {
    const int expert = base + threadIdx.x;
    int earlier = 0, count = 0;
    if (gridDim.x == 1) {
      count = count_pairs(p, expert);
    } else if (expert < schedule.experts) {
#pragma unroll 32
      for (uint32_t block = 0; block < gridDim.x; ++block) {
        const int part = p.counts[block * schedule.experts + expert];
        count += part;
        earlier += block < blockIdx.x ? part : 0;
      }
    }
    const int rows = (count + kRowUnit - 1) / kRowUnit * kRowUnit, tiles = (count + kTileRows - 1) / kTileRows;
    const int64_t before = sum_before_thread(int64_t{tiles} << 32 | rows, carried);
    const int start = static_cast<int>(before), tile_start = static_cast<int>(before >> 32);
    if (expert < schedule.experts && expert % gridDim.x == blockIdx.x) {
      if (expert == 0) schedule.starts[0] = schedule.tile_starts[0] = 0;
      schedule.starts[expert + 1] = start + rows;
      schedule.tile_starts[expert + 1] = tile_start + tiles;
      for (int row = start + count; row < start + rows; ++row) schedule.tokens[row] = -1, schedule.scales[row] = 0.0f;
    }

    int next = start + earlier;
    const auto record = [&](int pair, int64_t index, int i) {
      if (index < 0 || index >= schedule.experts) {
        if (base > 0) return;
        schedule.places[pair] = index == schedule.experts ? kNoPlace : kFaultyPlace;
        if (index != schedule.experts) report(p.faults, {kFaultExpert, pair, index, 0, schedule.experts});
      } else if (index >= base && index < base + kSortThreads) {
        const int row = shared.places[i];
        schedule.places[pair] = row;
        schedule.tokens[row] = pair / p.top_k;
        schedule.scales[row] = load_float(p.weights.data, pair, p.weights.dtype);
      }
    };
    for_pairs(p, expert, [&](int i) { shared.places[i] = next++; }, record);
  }
}

}  // namespace sennit::experts
