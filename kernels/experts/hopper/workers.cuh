// The two warpgroups that multiply. Each has 64 rows of a tile.
#pragma once

#include "experts/hopper/tail.cuh"
#include "tiles/product.cuh"

namespace sennit::experts::hopper {

template <class K, int DType>
struct Worker {
  static constexpr Format kFormat = DType == kBFloat16 ? kBf16 : kFp16;
  static constexpr Major kMajorA = K::kForm == kOverRows ? kOuterMajor : kSumMajor;
  static constexpr Major kMajorB = K::kForm == kByTransposed ? kSumMajor : kOuterMajor;
  using Sums = Block[kTileColumns / 16];

  const GroupedParams& p;
  Shared& shared;
  const int warp;
  Tail<K, DType> tail = {p, shared, warp};
  Turn turn = {};

  SENNIT_DEVICE Stage& wait() {
    mbarrier_wait(shared.full[turn.stage()], turn.parity());
    if (K::kGather != kGatherNone) fence_async_proxy();  // a gathered piece is an ordinary write
    return shared.stages[turn.stage()];
  }
  SENNIT_DEVICE void release(uint32_t count) { warp_arrive(shared.empty[count % kStages]); }

  SENNIT_DEVICE void multiply_part(Sums& sums, const Stage& stage, int part, bool add) {
    const Operand<kMajorA> a{shared_address(&stage.a[warp / 4])};
    const Operand<kMajorB> b{shared_address(stage.b)};
    wgmma<kTileColumns, kMajorA, kMajorB, 1, kFormat>(&sums[0][0], a.descriptor(part), b.descriptor(part), add);
  }

  // Whole steps, and then `parts` of 16 rows. Columns past a factor's width arrive as zeros, but rows past an expert's
  // must be left out.
  SENNIT_DEVICE void multiply(Sums& sums, int steps, int parts) {
    // The moves of a unit's backward wait for memory, so they are spread out where there is room.
    const int rests = K::kEnding == kUnitBackward && steps >= 32;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++turn.count) {
      const Stage& stage = wait();
      begin_products(sums);
#pragma unroll
      for (int part = 0; part < 4; ++part) multiply_part(sums, stage, part, step + part > 0);
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) release(turn.count - 1);
      if (!(step & rests)) tail.advance();
    }
    end_products(sums);
    if (steps > 0) release(turn.count - 1);
    if (K::kForm == kOverRows && parts > 0) {
      const Stage& stage = wait();
#pragma unroll 1
      for (int part = 0; part < parts; ++part) {
        begin_products(sums);
        multiply_part(sums, stage, part, steps + part > 0);
        wgmma_commit();
        tail.advance();
        end_products(sums);
      }
      release(turn.count++);
    }
  }

  SENNIT_DEVICE void run() {
    for (uint32_t n = 0;; ++n) {
      wait();
      const Job& job = shared.jobs[n % kJobs];
      const int rows = shuffle(job.rows, 0);
      const auto has_rows = [&](int first) {
        return first < (K::kForm == kOverRows ? p.product.a_width - shuffle(job.top, 0) : rows);
      };
      const int steps = K::kForm == kOverRows ? rows / 64 : (p.terms[0].depth + 63) / 64 + (p.terms[1].depth + 63) / 64;
      if (K::kForm == kOverRows ? rows > 0 : has_rows(warp / 4 * 64)) {
        Sums sums;
        multiply(sums, steps, rows % 64 / 16);
#pragma unroll 1
        while (!tail.is_done()) tail.advance();
        if (has_rows(16 * warp)) tail.take(job, [&](int block, int e) { return sums[block][e]; });
        continue;
      }
      // An idle expert, the end, or a tile that has no rows for this warpgroup.
      const int stages = rows > 0 ? steps : 1;
#pragma unroll 1
      for (int i = 0; i < stages || (rows <= 0 && !tail.is_done()); ++i) {
        if (i < stages) wait(), release(turn.count++);
        tail.advance();
      }
      if (rows < 0) break;
      if (K::kForm == kOverRows && has_rows(16 * warp)) tail.take(job, [](int, int) { return 0.0f; });
    }
    if (elect_lane()) store_wait<0>();
  }
};

}  // namespace sennit::experts::hopper
