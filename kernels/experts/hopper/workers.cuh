// The two warpgroups that multiply. Each has 64 rows of a tile, and each warp ends its own 16 without a barrier.
#pragma once

#include "experts/hopper/pipeline.cuh"
#include "experts/unit.cuh"
#include "tiles/product.cuh"

namespace sennit::experts::hopper {

template <class K, int DType>
struct Worker {
  static constexpr Format kFormat = DType == kBFloat16 ? kBf16 : kFp16;
  static constexpr Major kMajorA = K::kForm == kOverRows ? kOuterMajor : kSumMajor;
  static constexpr Major kMajorB = K::kForm == kByTransposed ? kSumMajor : kOuterMajor;
  static constexpr int kStrips = kTileColumns / 64;
  using Sums = Block[kTileColumns / 16];
  using Packed = Fragment[4];  // a strip

  const GroupedParams& p;
  Shared& shared;
  const int warp;
  Turn turn = {};
  uint32_t stored = 0;

  SENNIT_DEVICE Stage& wait() {
    mbarrier_wait(shared.full[turn.stage()], turn.parity());
    if (K::kGather != kGatherNone) fence_async_proxy();  // a gathered piece is an ordinary write
    return shared.stages[turn.stage()];
  }
  SENNIT_DEVICE void release(uint32_t count) { warp_arrive(shared.empty[count % kStages]); }

  SENNIT_DEVICE void multiply_part(Sums& sums, const Stage& stage, int part, bool add) {
    const Operand<kMajorA> a{shared_address(&stage.a[warp / 4]) + part * (kMajorA == kSumMajor ? 32 : 2048)};
    const Operand<kMajorB> b{shared_address(stage.b) + part * (kMajorB == kSumMajor ? 32 : 2048)};
    wgmma<kTileColumns, kMajorA, kMajorB, 1, kFormat>(&sums[0][0], a.descriptor(0), b.descriptor(0), add);
  }

  // Columns past a factor's width arrive as zeros, but rows past an expert's must be left out.
  SENNIT_DEVICE void multiply(Sums& sums, int depth) {
    const int whole = K::kForm == kOverRows ? depth / 64 : (depth + 63) / 64;
#pragma unroll 1
    for (int step = 0; step < whole; ++step, ++turn.count) {
      const Stage& stage = wait();
      begin_products(sums);
#pragma unroll
      for (int part = 0; part < 4; ++part) multiply_part(sums, stage, part, step + part > 0);
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) release(turn.count - 1);
    }
    end_products(sums);
    if (whole > 0) release(turn.count - 1);
    if (K::kForm == kOverRows && depth % 64) {
      const Stage& stage = wait();
#pragma unroll 1
      for (int part = 0; part < depth % 64 / 16; ++part) {
        begin_products(sums);
        multiply_part(sums, stage, part, whole + part > 0);
        wgmma_commit();
        end_products(sums);
      }
      release(turn.count++);
    }
  }

  SENNIT_DEVICE void skip(int stages) {
#pragma unroll 1
    for (int i = 0; i < stages; ++i) wait(), release(turn.count++);
  }

  SENNIT_DEVICE void store_strip(const Packed& x, const TensorMap& map, int column, int row, int half, int expert) {
    Strip& strip = shared.strips[warp][stored++ % 2];
    if (elect_lane()) store_wait<1>();
    sync_warp();
#pragma unroll
    for (int i = 0; i < 4; ++i) store(strip, 0, i, x[i]);
    fence_async_proxy();
    sync_warp();
    if (elect_lane()) {
      tma_store(map, column, row, half, expert, shared_address(&strip));
      store_commit();
    }
  }

  // Packs value(block, element) for the four blocks of a strip.
  template <class Value>
  SENNIT_DEVICE static void pack_strip(Packed& x, Value value) {
#pragma unroll
    for (int i = 0; i < 16; ++i)
      x[i / 4][i % 4] = pack_pair<DType>(value(i / 4, i % 4 * 2), value(i / 4, i % 4 * 2 + 1));
  }

  SENNIT_DEVICE void store_sums(const Sums& sums, int strip, const TensorMap& map, int column, int row, int half,
                                int expert) {
    Packed x;
    pack_strip(x, [&](int i, int e) { return sums[4 * strip + i][e]; });
    store_strip(x, map, column, row, half, expert);
  }

  template <bool Gated>
  SENNIT_DEVICE void end_in_unit(const Sums& sums, int left, int row, const float (&scales)[2]) {
#pragma unroll
    for (int strip = 0; strip < (Gated ? kStrips / 2 : kStrips); ++strip) {
      const int column = left + 64 * strip, up = (strip + kStrips / 2) % kStrips;
      if (column >= p.unit.width) break;
      if (p.unit.projected) {
        store_sums(sums, strip, p.projected, column, row, 0, 0);
        if (Gated) store_sums(sums, up, p.projected, column, row, 1, 0);
      }
      Packed hidden;
      pack_strip(hidden, [&](int i, int e) {
        return hidden_of(sums[4 * strip + i][e], Gated ? sums[4 * up + i][e] : 1.0f, scales[own_row(e)], p.unit.relu2);
      });
      store_strip(hidden, p.out, column, row, 0, 0);
    }
  }

  // The sums are the gradient of `hidden`.
  SENNIT_DEVICE void end_in_unit_backward(const Sums& sums, int left, int row, const float (&scales)[2], int part) {
    float d_scales[2] = {};
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const int column = left + 64 * strip;
      if (column >= p.unit.width) break;
      Packed gate, up, hidden;
      const Stage& stage = wait();
      load_rows(gate, stage.b[warp / 4], warp % 4);
      if (p.unit.gated) {
        load_rows(up, stage.b[2 + warp / 4], warp % 4);
      } else {
        pack_strip(up, [](int, int) { return 1.0f; });
      }
      release(turn.count++);
#pragma unroll
      for (int n = 0; n < 16; ++n) {
        const int i = n / 4, pair = n % 4;
        UnitGradients d[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          d[half] = unit_gradients(half_of<DType>(gate[i][pair], half), half_of<DType>(up[i][pair], half),
                                   scales[pair % 2], sums[4 * strip + i][2 * pair + half], p.unit.relu2);
          d_scales[pair % 2] += d[half].scale;
        }
        gate[i][pair] = pack_pair<DType>(d[0].gate, d[1].gate);
        up[i][pair] = pack_pair<DType>(d[0].up, d[1].up);
        hidden[i][pair] = pack_pair<DType>(d[0].hidden, d[1].hidden);
      }
      store_strip(gate, p.projected, column, row, 0, 0);
      if (p.unit.gated) store_strip(up, p.projected, column, row, 1, 0);
      store_strip(hidden, p.out, column, row, 0, 0);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float sum = row_sum(d_scales[i]);
      if (lane_index() % 4 == 0) p.unit.d_scales[int64_t{part} * p.unit.rows + row + row_of(2 * i)] = sum;
    }
  }

  SENNIT_DEVICE void run() {
    for (uint32_t n = 0;; ++n) {
      wait();
      Job job = shared.jobs[n % kJobs];
      job.rows = shuffle(job.rows, 0);
      if (job.rows < 0) break;
      const int height = K::kForm == kOverRows ? p.product.a_width - job.top : job.rows, depth = depth_of<K>(p, job);
      const int left = first_column<K>(p, job), row = job.top + 16 * warp;
      const bool has_rows = 16 * warp < height;
      float scales[2] = {};
      if (K::kEnding != kStore && has_rows) {
        for (int i = 0; i < 2; ++i) scales[i] = p.product.schedule.scales[row + row_of(2 * i)];
      }

      if (K::kForm == kOverRows && depth == 0) {
        skip(1);
        for (int column = left; has_rows && column < min(left + kTileColumns, p.product.out_width); column += 64)
          store_strip({}, p.out, column, row, 0, job.expert);
        continue;
      }
      if (K::kForm != kOverRows && warp / 4 * 64 >= height) {
        skip((depth + 63) / 64 + saved_stages<K>(p, left));
        continue;
      }
      Sums sums;
      multiply(sums, depth);
      if (!has_rows) {
        skip(saved_stages<K>(p, left));
      } else if constexpr (K::kEnding == kUnit) {
        p.unit.gated ? end_in_unit<true>(sums, left, row, scales) : end_in_unit<false>(sums, left, row, scales);
      } else if constexpr (K::kEnding == kUnitBackward) {
        end_in_unit_backward(sums, left, row, scales, job.across);
      } else {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          if (left + 64 * strip >= p.product.out_width) break;
          store_sums(sums, strip, p.out, left + 64 * strip, row, 0, K::kForm == kOverRows ? job.expert : 0);
        }
      }
    }
    if (elect_lane()) store_wait<0>();
  }
};

}  // namespace sennit::experts::hopper
