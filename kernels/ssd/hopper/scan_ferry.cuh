// Short sequences move more bytes of state than of tokens. The copy engine ferries their fp32 states through shared
// memory, so that the state's warps wait neither for the next to arrive nor for the last to leave. Each warp moves its
// own 16 rows, and a slab has all 64.
//
// No leg may be a summary. With three stages an output warp sees every other phase of a stage's barriers, and only the
// state's offers keep it from taking an earlier phase for its own.
#pragma once

#include "primitives/barrier.cuh"
#include "ssd/hopper/state.cuh"
#include "tiles/transfer.cuh"

namespace sennit::ssd::hopper {

template <int Slices, bool Present>
struct Ferry {};

template <int Slices>
struct Ferry<Slices, true> {
  static constexpr int kSize = State<Slices>::kSize, kRowBytes = kSize * sizeof(float);
  static constexpr int kPitch = kSize + 8;  // so that a warp's rows lie in different banks
  using Pair = Vector<float, 2>;

  alignas(16) float entering[kWidth][kPitch];
  alignas(16) float leaving[kWidth][kPitch];
  int next_sources[4];  // for each stage, that of the following chunk of its leg
  Mbarrier arrived[4];

  SENNIT_DEVICE void init() {
    for (Mbarrier& barrier : arrived) mbarrier_init(barrier, 1);
  }

  SENNIT_DEVICE void request(const float* slab, int warp) {
    fence_async_proxy();
    if (lane_index() == 0) mbarrier_arrive_expecting(arrived[warp], 16 * kRowBytes);
    sync_warp();
    const int row = 16 * warp + lane_index();
    if (lane_index() < 16) bulk_load(shared_address(entering[row]), slab + row * kSize, kRowBytes, arrived[warp]);
    sync_warp();
  }

  // Adds what was requested.
  SENNIT_DEVICE void receive(State<Slices>& state, int parity, int warp) {
    mbarrier_wait(arrived[warp], parity);
    const float* own = &entering[16 * warp + row_of(0)][column_of(0)];
    state.for_quads([&](float* x, int i) {
      const Pair upper = *reinterpret_cast<const Pair*>(own + 8 * i);
      const Pair lower = *reinterpret_cast<const Pair*>(own + 8 * i + 8 * kPitch);
      x[0] += upper.at[0], x[1] += upper.at[1], x[2] += lower.at[0], x[3] += lower.at[1];
    });
  }

  SENNIT_DEVICE void send(State<Slices>& state, float* slab, int warp) {
    store_wait<0>();
    sync_warp();
    float* own = &leaving[16 * warp + row_of(0)][column_of(0)];
    state.for_quads([&](float* x, int i) {
      *reinterpret_cast<Pair*>(own + 8 * i) = {x[0], x[1]};
      *reinterpret_cast<Pair*>(own + 8 * i + 8 * kPitch) = {x[2], x[3]};
    });
    fence_async_proxy();
    sync_warp();
    const int row = 16 * warp + lane_index();
    if (lane_index() < 16) bulk_store(slab + row * kSize, shared_address(leaving[row]), kRowBytes);
    store_commit();
    sync_warp();
  }
};

}  // namespace sennit::ssd::hopper
