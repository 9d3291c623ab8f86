// What a warp makes of its 16 rows of a tile. It rounds the sums, which frees them for the next tile, and does the rest
// in small moves between that tile's steps, while the tensor cores are busy. A strip of 64 columns takes one move if it
// is only stored, and else four.
#pragma once

#include "experts/hopper/pipeline.cuh"
#include "experts/unit.cuh"

namespace sennit::experts::hopper {

template <class K, int DType>
struct Tail {
  static constexpr int kStrips = kTileColumns / 64, kMoves = K::kEnding == kStore ? 1 : 4;
  static constexpr uint32_t kTwoOnes = DType == kBFloat16 ? kOnes : 0x3c003c00u;

  const GroupedParams& p;
  Shared& shared;
  const int warp;
  Fragment held[kStrips][4] = {};
  int left = 0, row = 0, expert = 0, move = 0, moves = 0;
  uint32_t uses = 0;  // of the strips by stores, or in a unit's backward of their barrier
  float scales[2] = {1.0f, 1.0f}, d_scales[2] = {};

  SENNIT_DEVICE bool is_done() const { return move >= moves; }

  // `value` takes a block and an element. The last tile must be done.
  template <class Value>
  SENNIT_DEVICE void take(const Job& job, Value value) {
#pragma unroll
    for (int n = 0; n < 16 * kStrips; ++n)
      held[n / 16][n / 4 % 4][n % 4] = pack_pair<DType>(value(n / 4, n % 4 * 2), value(n / 4, n % 4 * 2 + 1));
    left = shuffle(job.across, 0) * tile_width<K>(p), row = shuffle(job.top, 0) + 16 * warp;
    if (K::kForm == kOverRows) expert = shuffle(job.expert, 0);
    const int columns = min(tile_width<K>(p), (K::kEnding == kStore ? p.product.out_width : p.unit.width) - left);
    move = 0, moves = (columns + 63) / 64 * kMoves;
    if (K::kEnding != kStore && !K::kDense) {
      for (int i = 0; i < 2; ++i) scales[i] = p.product.schedule.scales[row + row_of(2 * i)];
    }
  }

  SENNIT_DEVICE void advance() {
    if (is_done()) return;
    if constexpr (K::kEnding == kStore) {
      store_held(move, p.out, uses++ % 2);
    } else {
      K::kEnding == kUnit ? advance_unit() : advance_unit_backward();
    }
    ++move;
  }

 private:
  SENNIT_DEVICE int column() const { return left + move / kMoves * 64; }
  SENNIT_DEVICE Strip& strip(int slot) { return shared.strips[warp][slot]; }

  // Registers cannot be indexed at run time.
  SENNIT_DEVICE uint32_t held_pair(int which, int block, int pair) const {
    const uint32_t low = which % 2 ? held[1][block][pair] : held[0][block][pair];
    return which < 2 ? low : which % 2 ? held[3][block][pair] : held[2][block][pair];
  }

  // Waits until all stores but the latest have left their strips.
  SENNIT_DEVICE void make_room() {
    if (elect_lane()) store_wait<1>();
    sync_warp();
  }

  SENNIT_DEVICE void send(int slot, const TensorMap& map) {
    tma_store(map, column(), row, expert, 0, shared_address(&strip(slot)));
    store_commit();
  }

  SENNIT_DEVICE bool publish() {
    fence_async_proxy();
    sync_warp();
    return elect_lane();
  }

  SENNIT_DEVICE void store_held(int which, const TensorMap& map, int slot) {
    make_room();
#pragma unroll
    for (int n = 0; n < kStrips; ++n) {
      if (n != which) continue;
#pragma unroll
      for (int block = 0; block < 4; ++block) store(strip(slot), 0, block, held[n][block]);
    }
    if (publish()) send(slot, map);
  }

  // A gate's strip is followed by the up's.
  template <int First, bool Relu2>
  SENNIT_DEVICE void activate_half(int which) {
#pragma unroll
    for (int block = First; block < First + 2; ++block) {
      Fragment x;
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const uint32_t gate = held_pair(which, block, pair),
                       up = p.unit.gated ? held_pair(which | 1, block, pair) : kTwoOnes;
        const auto hidden = [&](int i) {
          return hidden_of(half_of<DType>(gate, i), half_of<DType>(up, i), scales[pair % 2], Relu2);
        };
        x[pair] = pack_pair<DType>(hidden(0), hidden(1));
      }
      store(strip(uses % 2), 0, block, x);
    }
  }

  SENNIT_DEVICE void advance_unit() {
    const int which = move / kMoves << p.unit.gated, phase = move % kMoves;
    if (phase < 2) {
      if (p.unit.projected && phase <= p.unit.gated) store_held(which + phase, phase ? p.up : p.gate, uses++ % 2);
    } else if (phase == 2) {
      make_room();
      p.unit.relu2 ? activate_half<0, true>(which) : activate_half<0, false>(which);
    } else {
      p.unit.relu2 ? activate_half<2, true>(which) : activate_half<2, false>(which);
      if (publish()) send(uses % 2, p.out);
      ++uses;
    }
  }

  // The strips' projections become their gradients, and the held gradient of `hidden` becomes its value.
  template <int First, bool Relu2>
  SENNIT_DEVICE void differentiate_half(int which) {
#pragma unroll
    for (int block = First; block < First + 2; ++block) {
      Fragment gate, up = {kTwoOnes, kTwoOnes, kTwoOnes, kTwoOnes};
      load(gate, strip(0), 0, block);
      if (p.unit.gated) load(up, strip(1), 0, block);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        UnitGradients d[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          d[half] = unit_gradients(half_of<DType>(gate[pair], half), half_of<DType>(up[pair], half), scales[pair % 2],
                                   half_of<DType>(held_pair(which, block, pair), half), Relu2);
          d_scales[pair % 2] += d[half].scale;
        }
        gate[pair] = pack_pair<DType>(d[0].gate, d[1].gate);
        up[pair] = pack_pair<DType>(d[0].up, d[1].up);
        // The first strip is done with before any other needs its place.
        held[0][block][pair] = pack_pair<DType>(d[0].hidden, d[1].hidden);
      }
      store(strip(0), 0, block, gate);
      if (p.unit.gated) store(strip(1), 0, block, up);
    }
  }

  SENNIT_DEVICE void fetch_saved() {
    Mbarrier& barrier = shared.fetched[warp];
    store_wait<0>();
    mbarrier_arrive_expecting(barrier, sizeof(Strip) * (1 + p.unit.gated));
    tma_load(shared_address(&strip(0)), p.saved_gate, column(), row, 0, 0, barrier);
    if (p.unit.gated) tma_load(shared_address(&strip(1)), p.saved_up, column(), row, 0, 0, barrier);
  }

  SENNIT_DEVICE void advance_unit_backward() {
    const int which = move / kMoves, phase = move % kMoves;
    if (phase == 0) {
      if (elect_lane()) fetch_saved();
    } else if (phase == 1) {
      mbarrier_wait(shared.fetched[warp], uses++ % 2);
      p.unit.relu2 ? differentiate_half<0, true>(which) : differentiate_half<0, false>(which);
    } else if (phase == 2) {
      p.unit.relu2 ? differentiate_half<2, true>(which) : differentiate_half<2, false>(which);
      if (publish()) {
        send(0, p.gate);
        p.unit.gated ? send(1, p.up) : store_commit();
      }
    } else {
      if (p.product.out) store_held(0, p.out, 0);
      if (!K::kDense && move + 1 == moves) store_scale_gradients();
    }
  }

  SENNIT_DEVICE void store_scale_gradients() {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float sum = row_sum(d_scales[i]);
      if (lane_index() % 4 == 0)
        p.unit.d_scales[int64_t{left / kTileColumns} * p.unit.rows + row + row_of(2 * i)] = sum;
      d_scales[i] = 0.0f;
    }
  }
};

}  // namespace sennit::experts::hopper
