// A scan's copying warps. Each owns one stage: it fills it, stores its result, and fills it again. That leaves it the
// time of all the other stages to wait for dt.
#pragma once

#include "ssd/hopper/decay.cuh"
#include "ssd/hopper/scan_shared.cuh"

namespace sennit::ssd::hopper {

SENNIT_DEVICE Chunk chunk_of_row(const SsdScanParams& p, int row, int index) {
  if (p.table.chunks) return p.table.chunks[int64_t(row) * p.table.pitch + index];
  return {index * kChunk, min(p.sizes.tokens - index * kChunk, kChunk), index == 0 ? row : kCarried, -1};
}

// Backwards, the state starts again wherever the following chunk's did.
SENNIT_DEVICE Chunk chunk_of_turn(const SsdScanParams& p, const Walk& walk, int turn) {
  if (!p.reverse) return chunk_of_row(p, walk.row, turn);
  Chunk chunk = chunk_of_row(p, walk.row, walk.row_turns - 1 - turn);
  chunk.source = turn == 0 ? walk.row : chunk_of_row(p, walk.row, walk.row_turns - turn).source;
  return chunk;
}

SENNIT_DEVICE int checkpoint_window(const SsdScanParams& p, const Chunk& chunk) {
  const int edge = p.reverse ? chunk.begin + chunk.length : chunk.begin;
  return p.checkpoints && (edge % kWindow == 0 || edge == p.sizes.tokens) ? chunk.begin / kWindow : -1;
}

SENNIT_DEVICE void write_factors(ScanFactors& factors, const SsdScanParams& p, const Chunk& chunk,
                                 const Decay<2>& decay) {
  const float last = shuffle(decay.levels[1], 31);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int slot = column_slot(2 * lane_index()) + i;
    const float level = decay.levels[i], step = decay.steps[i];
    const float from_start = fast_exp2(level), to_end = fast_exp2(last - level) * step;
    factors.level[slot] = p.reverse ? -level : level;
    factors.row_scale[slot] = p.reverse ? step : 1.0f;
    factors.column_scale[slot] = p.reverse ? 1.0f : step;
    factors.read[slot] = p.reverse ? to_end : from_start;
    factors.write[slot] = p.reverse ? from_start : to_end;
  }
  if (lane_index() == 0) factors.orders = {chunk.source, checkpoint_window(p, chunk), chunk.span, fast_exp2(last)};
}

// Returns when the panel may be overwritten.
SENNIT_DEVICE void store_output(const SsdScanParams& p, const Walk& walk, const Chunk& chunk, const Panel& out) {
  const Sizes& sizes = p.sizes;
  if (chunk.length < kChunk) {
    const int64_t first =
        ((int64_t(walk.row) * sizes.tokens + chunk.begin) * sizes.heads + walk.head) * sizes.head_size;
    store_corner(p.out + first + walk.first_channel, sizes.heads * sizes.head_size, out, chunk.length,
                 sizes.head_size - walk.first_channel);
  } else if (elect_lane()) {
    tma_store(p.out_map, walk.first_channel, walk.head, chunk.begin, walk.row, shared_address(&out));
    store_commit();
    store_wait<0>();
  }
  sync_warp();
}

template <bool Summary, int Slices>
SENNIT_DEVICE void run_copies(ScanShared<Slices>& shared, const SsdScanParams& p, const Walk& walk, int index) {
  constexpr int kStages = ScanShared<Slices>::kStages;
  if (index >= min(kStages, walk.turns)) return;
  ScanStage<Slices>& stage = shared.stages[index];
  const int group = walk.head / p.sizes.group;
  Chunk previous = {};
  int parity = 1;
#pragma unroll 1
  for (int turn = index; turn < walk.turns; turn += kStages, parity ^= 1) {
    const Chunk chunk = chunk_of_turn(p, walk, walk.first_turn + turn);
    if (elect_lane()) {
      tma_prefetch(p.x, walk.first_channel, walk.head, chunk.begin, walk.row);
      // The heads of a group take turns to ask for what they share.
      if ((walk.head + turn) % min(p.sizes.group, 8) == 0) {
#pragma unroll
        for (int i = 0; i < Slices; ++i) {
          tma_prefetch(p.writer, kWidth * i, group, chunk.begin, walk.row);
          if (!Summary) tma_prefetch(p.reader, kWidth * i, group, chunk.begin, walk.row);
        }
      }
    }
    const Decay<2> decay(p.steps, walk.row, chunk.begin, chunk.length, walk.head);

    mbarrier_wait(shared.done[index], parity);
    Mbarrier& loaded = shared.loaded[index];
    if (elect_lane()) {
      mbarrier_arrive_expecting(loaded, (1 + (Summary ? 1 : 2) * Slices) * sizeof(Panel));
#pragma unroll
      for (int i = 0; i < Slices; ++i) {
        tma_load(shared_address(&stage.writer[i]), p.writer, kWidth * i, group, chunk.begin, walk.row, loaded);
        if (Summary) continue;
        tma_load(shared_address(&stage.reader[i]), p.reader, kWidth * i, group, chunk.begin, walk.row, loaded);
      }
    }
    if (!Summary) store_output(p, walk, previous, stage.x);
    if (elect_lane()) {
      tma_load(shared_address(&stage.x), p.x, walk.first_channel, walk.head, chunk.begin, walk.row, loaded);
    }
    write_factors(shared.factors[index], p, chunk, decay);
    // The reader's rows past the end reach only rows of out that are never stored.
    if (chunk.length < kChunk) {
      mbarrier_wait(loaded, parity ^ 1);
      clear_last_rows(stage.x, chunk.length, lane_index(), 32);
#pragma unroll
      for (int i = 0; i < Slices; ++i) clear_last_rows(stage.writer[i], chunk.length, lane_index(), 32);
    }
    warp_publish(shared.ready[index]);
    previous = chunk;
  }
  if (Summary) return;
  mbarrier_wait(shared.done[index], parity);
  store_output(p, walk, previous, stage.x);
}

}  // namespace sennit::ssd::hopper
