// dK and dV at head sizes 192 and 256, where one worker's registers cannot hold both. A block keeps 64 keys, and its
// workers share the products:
//   the first:   S = K Q^T      dV += P dO
//   the second:  dP = V dO^T    dK += dS Q
// They issue in that order, S, dP, dV, dK. P passes from each lane of the first to the same lane of the second.
#pragma once

#include "attention/hopper/gradients.cuh"
#include "attention/hopper/stored.cuh"

namespace sennit::attention::hopper {

template <Format F, int KeySize, int ValueSize, int Stages, int Held>
struct WideKeys : Tiling<F, kKeys, KeySize, ValueSize, kKeyRowsWide, kKeyStep, Stages, Stages> {
  static constexpr int kHeld = Held, kPartReaders = 8;
};

template <class T>
struct WideKeyShared {
  typename T::KeptFirst kept_first;
  typename T::KeptSecond kept_second;
  typename T::First first;
  typename T::Second second;
  Vector<uint32_t, 4> weights[T::kBlocks][128];  // times the softcap's slope
  Buffers<float[T::kStep], T::kFirstStages> shifts;
  Buffers<float[T::kStep], T::kSecondStages> deltas;
  Control<T> control;
};

template <class T, bool Bounds>
struct WideKeyWorker {
  static constexpr int kBlocks = T::kBlocks;
  static constexpr int kWeightsReady = 3;  // a named barrier
  WideKeyShared<T>& shared;
  const PassParams& p;
  const int warp;
  uint32_t n = 0, loads = 0;

  SENNIT_DEVICE void share(const Fragment (&weights)[kBlocks]) {
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      shared.weights[b][threadIdx.x % 128] = {weights[b][0], weights[b][1], weights[b][2], weights[b][3]};
    }
  }

  // The first worker's arithmetic, from S to P.
  SENNIT_DEVICE void find_weights(Fragment (&weights)[kBlocks], Block (&scores)[kBlocks],
                                  const Mask<T::kStep, T::kKept>& mask, const Work& work,
                                  const FetchedValues<kBlocks>& shifts) {
    if (__builtin_expect(p.cap_scale == 0.0f, 1)) {
      mask.apply(scores, work, warp);
      weigh<Bounds, kBlocks>(scores, p.exp_scale, shifts);
      round_to<T::kFormat>(weights, scores);
      share(weights);
    } else {
      Block slopes[kBlocks];
      for_elements<kBlocks>([&](int b, int e) { scores[b][e] = fast_tanh(scores[b][e] * p.cap_scale); });
      mask.apply(scores, work, warp);
      shifts.template for_each<kBlocks>([&](int b, int e, float shift) {
        const float capped = fmaxf(scores[b][e], -1.0f);
        scores[b][e] = weight_of(scores[b][e], p.exp_scale, shift);
        slopes[b][e] = scores[b][e] * fmaf(-capped, capped, 1.0f);
      });
      round_to<T::kFormat>(weights, slopes);
      share(weights);
      round_to<T::kFormat>(weights, scores);
    }
    arrive_named(kWeightsReady, 256);
  }

  // The second's, from dP to dS.
  SENNIT_DEVICE void find_slopes(Fragment (&d_scores)[kBlocks], Block (&slopes)[kBlocks],
                                 const FetchedValues<kBlocks>& deltas) {
    sync_named(kWeightsReady, 256);
    Vector<uint32_t, 4> weights;
    deltas.template for_each<kBlocks>([&](int b, int e, float delta) {
      if (e == 0) weights = shared.weights[b][threadIdx.x % 128];
      slopes[b][e] = unpack_half<T::kFormat>(weights.at[e / 2], e % 2) * (slopes[b][e] - delta);
    });
    round_to<T::kFormat>(d_scores, slopes);
  }

  // A worker multiplies its kept rows by one walked tensor, and then the result by the other.
  template <int Worker, int Blocks, class Kept, class Own, class Other, int Stages>
  SENNIT_DEVICE void walk(Block (&sums)[Blocks], const Work& work, int tiles, const Kept& kept, Own& own,
                          Ring<Stages>& own_ring, Other& other, Ring<Stages>& other_ring) {
    const Turns<2> turns{Worker};
    Mask<T::kStep, T::kKept> mask;
    mask.start(work, warp);
    KeptRows<T::kHeld> rows;
    shared.control.kept[0].wait_full(loads);
    rows.load(kept, warp % 4);
#pragma unroll 1
    for (int head = 0; tiles > 0; ++n) {
      Block scores[kBlocks];
      own_ring.wait_full(n);
      turns.take();
      begin_products();
      rows.multiply(scores, kept, 0, own[n]);
      turns.pass();
      const FetchedValues<kBlocks> values(Worker == 0 ? shared.shifts[n] : shared.deltas[n]);
      other_ring.wait_full(n);
      end_products(scores);

      Fragment rounded[kBlocks];
      Worker == 0 ? find_weights(rounded, scores, mask, work, values) : find_slopes(rounded, scores, values);
      turns.take();
      begin_products(sums, rounded);
      product<kAdd>(sums, rounded, other[n].over_rows());
      wgmma_commit();
      turns.pass();
      own_ring.release(n);
      if (Worker == 1 && T::kKeySize == 256 && p.d_scores) {
        store_tile(stored_tile(p, work.launch_head * p.batch.group + head, mask.column, work.first_row), warp % 4,
                   rounded);
      }
      if (++head == p.batch.group) head = 0, --tiles, mask.advance();
      if (tiles == 0) shared.control.kept[0].release(loads++);
      end_products(sums, rounded);
      other_ring.release(n);
    }
  }

  template <int Worker>
  SENNIT_DEVICE void run_as() {
    Control<T>& control = shared.control;
    Turns<2>{Worker}.start();
    for (uint32_t item = 0;; ++item) {
      const int tiles = control.wait_item(item);
      if (tiles < 0) return;
      const Work& work = control.work[item];
      Block sums[(Worker == 0 ? T::kValueSize : T::kKeySize) / 16];
      clear(sums);
      if (tiles > 0) {
        if constexpr (Worker == 0) {
          walk<0>(sums, work, tiles, shared.kept_first, shared.first, control.first, shared.second, control.second);
        } else {
          walk<1>(sums, work, tiles, shared.kept_second, shared.second, control.second, shared.first, control.first);
        }
      }
      write_gradient<T::kFormat>(p, 1 - Worker, work, warp % 4, sums);
      control.items.release(item);
    }
  }

  SENNIT_DEVICE void run() { warp < 4 ? run_as<0>() : run_as<1>(); }
};

template <class T>
SENNIT_DEVICE void wide_keys(const PassParams& p) {
  run_backward<T, WideKeyShared<T>, WideKeyWorker>(p);
}

}  // namespace sennit::attention::hopper
