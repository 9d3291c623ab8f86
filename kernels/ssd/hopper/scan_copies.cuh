// A scan's copying warps. Each owns one stage: it fills it, stores its result, and fills it again. That leaves it the
// time of all the other stages to wait for dt. They also take the block's legs, so the ring stays full between two.
#pragma once

#include "primitives/atomic.cuh"
#include "ssd/hopper/decay.cuh"
#include "ssd/hopper/scan_shared.cuh"

namespace sennit::ssd::hopper {

constexpr int kCopyBarrier = 1;

// Where a stage's result goes. Nothing is stored if `length` is 0.
struct Target {
  int row, head, first_channel, begin, length;
};

SENNIT_DEVICE int checkpoint_window(const SsdScanParams& p, const Chunk& chunk) {
  const int edge = p.reverse ? chunk.begin + chunk.length : chunk.begin;
  return p.checkpoints && (edge % kWindow == 0 || edge == p.sizes.tokens) ? chunk.begin / kWindow : -1;
}

SENNIT_DEVICE void load_skips(float (&skips)[2], const SsdScanParams& p, const Leg& leg) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int channel = min(leg.first_channel + 2 * lane_index() + i, p.sizes.head_size - 1);
    skips[i] = load_or_zero(p.d, p.d_per_channel ? leg.head * p.sizes.head_size + channel : leg.head);
  }
}

SENNIT_DEVICE void write_factors(ScanFactors& factors, const SsdScanParams& p, const Chunk& chunk,
                                 const Decay<2>& decay, const float (&skips)[2]) {
  const float last = shuffle(decay.levels[1], 31);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int slot = column_slot(2 * lane_index()) + i;
    const float level = decay.levels[i], step = decay.steps[i];
    const float from_start = fast_exp2(level), to_end = fast_exp2(last - level) * step;
    factors.level[slot] = p.reverse ? -level : level;
    factors.step[slot] = step;
    factors.read[slot] = p.reverse ? to_end : from_start;
    factors.write[slot] = p.reverse ? from_start : to_end;
    factors.skip[slot] = skips[i];
  }
  if (lane_index() == 0) factors.orders = {chunk.source, checkpoint_window(p, chunk), chunk.span, fast_exp2(last)};
}

// Starts the store. The panel may be overwritten after store_wait().
SENNIT_DEVICE void store_output(const SsdScanParams& p, const Target& to, const Panel& out) {
  const Sizes& sizes = p.sizes;
  if (to.length < kChunk) {
    const int64_t first = ((int64_t(to.row) * sizes.tokens + to.begin) * sizes.heads + to.head) * sizes.head_size;
    store_corner(p.out + first + to.first_channel, sizes.heads * sizes.head_size, out, to.length,
                 sizes.head_size - to.first_channel);
  } else if (elect_lane()) {
    tma_store(p.out_map, to.first_channel, to.head, to.begin, to.row, shared_address(&out));
    store_commit();
  }
  sync_warp();
}

// The heads of a group take turns to ask for what they share.
template <int Slices>
SENNIT_DEVICE void prefetch_chunk(const SsdScanParams& p, const Leg& leg, int group, int begin, uint32_t turn) {
  tma_prefetch(p.x, leg.first_channel, leg.head, begin, leg.row);
  if ((leg.head + turn) & (p.sizes.group >= 8 ? 7 : p.sizes.group >= 2)) return;
#pragma unroll
  for (int i = 0; i < Slices; ++i) {
    tma_prefetch(p.writer, kWidth * i, group, begin, leg.row);
    if (leg.task == kScan) tma_prefetch(p.reader, kWidth * i, group, begin, leg.row);
  }
}

// The panel from which the last result is being stored comes last.
template <int Slices>
SENNIT_DEVICE void load_chunk(ScanStage<Slices>& stage, Mbarrier& loaded, const SsdScanParams& p, const Leg& leg,
                              int group, int begin) {
  mbarrier_arrive_expecting(loaded, (1 + (leg.task == kScan ? 2 : 1) * Slices) * sizeof(Panel));
  tma_load(shared_address(&stage.x), p.x, leg.first_channel, leg.head, begin, leg.row, loaded);
#pragma unroll
  for (int i = 0; i < Slices; ++i) {
    tma_load(shared_address(&stage.writer[i]), p.writer, kWidth * i, group, begin, leg.row, loaded);
  }
  if (leg.task != kScan) return;
#pragma unroll
  for (int i = Slices - 1; i >= 0; --i) {
    if (i == 0) store_wait<0>();
    tma_load(shared_address(&stage.reader[i]), p.reader, kWidth * i, group, begin, leg.row, loaded);
  }
}

// The number of the block's leg `count`. Without a counter each block has one.
template <int Slices>
SENNIT_DEVICE uint32_t take_leg(ScanShared<Slices>& shared, const SsdScanParams& p, int count, int index) {
  if (!p.relay.legs_taken) return count == 0 ? blockIdx.x : gridDim.x;
  if (index == 0 && lane_index() == 0) shared.leg_numbers[count % 2] = atomic_add(p.relay.legs_taken, 1);
  sync_named(kCopyBarrier, 32 * shared.kStages);
  return shuffle(shared.leg_numbers[count % 2], 0);
}

template <int Slices>
SENNIT_DEVICE void run_copies(ScanShared<Slices>& shared, const SsdScanParams& p, int index) {
  ScanStage<Slices>& stage = shared.stages[index];
  ScanFactors& factors = shared.factors[index];
  Target previous = {};
  int parity = 0, turn = index;
#pragma unroll 1
  for (int count = 0;; ++count) {
    const Leg leg = find_leg(p, take_leg(shared, p, count, index));
    if (leg.task == kStop) break;
    const int group = leg.head / p.sizes.group, turns = max(leg.turns, 1);
    const HeadSteps head(p.steps, leg.row, leg.head);
    float skips[2];
    load_skips(skips, p, leg);
#pragma unroll 1
    for (; turn < turns; turn += shared.kStages, parity ^= 1) {
      const Chunk chunk = chunk_of_turn(p, leg, turn);
      if (elect_lane()) prefetch_chunk<Slices>(p, leg, group, chunk.begin, turn);
      const Decay<2> decay(p.steps, head, chunk.begin, chunk.length);

      mbarrier_wait(shared.done[index], parity ^ 1);
      store_output(p, previous, stage.reader[0]);
      if (elect_lane()) load_chunk(stage, shared.loaded[index], p, leg, group, chunk.begin);
      write_factors(factors, p, chunk, decay, skips);
      if (lane_index() == 0) {
        if (turn == 0) factors.leg = leg;
        factors.leg.task = leg.task;
      }
      // The reader's rows past the end reach only rows of out that are never stored.
      if (chunk.length < kChunk) {
        mbarrier_wait(shared.loaded[index], parity);
        clear_last_rows(stage.x, chunk.length, lane_index(), 32);
#pragma unroll
        for (int i = 0; i < Slices; ++i) clear_last_rows(stage.writer[i], chunk.length, lane_index(), 32);
      }
      warp_publish(shared.ready[index]);
      previous = {leg.row, leg.head, leg.first_channel, chunk.begin, leg.task == kScan ? chunk.length : 0};
    }
    turn -= turns;
  }

  mbarrier_wait(shared.done[index], parity ^ 1);
  store_output(p, previous, stage.reader[0]);
  if (lane_index() == 0) factors.leg.task = kStop;
  warp_arrive(shared.ready[index]), warp_arrive(shared.loaded[index]);
  store_wait<0>();
}

}  // namespace sennit::ssd::hopper
