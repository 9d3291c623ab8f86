// Attention's forward. A block keeps a tile of queries and walks their keys from the last. Each worker owns 64 queries:
//   S = Q K^T      P = 2^(S scale - shift)      O += P V
// A step issues this tile's S together with the previous tile's P V, and takes the softmax while the other
// workers' products run. That goes on from one item into the next, so the tensor cores never wait for an output.
#include "attention/hopper/feed.cuh"
#include "attention/hopper/softmax.cuh"

namespace sennit::attention::hopper {

template <Format F, int KeySize, int ValueSize, int Rows, int Step, int Stages>
struct Forward : Tiling<F, kQueries, KeySize, ValueSize, Rows, Step, Stages, Stages> {
  static constexpr bool kBackward = false;
};

template <class T>
struct ForwardShared {
  typename T::KeptFirst kept_first;
  typename T::First first;
  typename T::Second second;
  Control<T> control;
};

// The block's first step, one inside an item, and the first of a later item.
enum Stage { kOpening, kInner, kCrossing };

template <class T>
struct ForwardWorker {
  ForwardShared<T>& shared;
  Control<T>& control;
  const PassParams& p;
  const int warp;
  const Turns<T::kWorkers> turns;
  uint32_t item = 0, n = 0;
  int tiles;  // left in the item
  Mask<T::kStep, T::kKept> mask;
  Softmax<T::kFormat, T::kBlocks> softmax;
  Fragment weights[T::kBlocks];
  Block output[T::kValueSize / 16];

  SENNIT_DEVICE ForwardWorker(ForwardShared<T>& shared, const PassParams& p, int warp)
      : shared(shared), control(shared.control), p(p), warp(warp), turns{warp / 4} {}

  SENNIT_DEVICE void add_values() {
    product<kAdd>(output, weights, shared.second[n - 1].over_rows());
    wgmma_commit();
  }

  // These two end the previous item.
  SENNIT_DEVICE void write_lse(float (&factors)[2]) {
    const Work& work = control.work[item - 1];
    const int lane = lane_index();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = 16 * warp + lane / 4 + 8 * r;
      const float lse = softmax.finish(r, factors[r], p.exp_scale, work.sink);
      if (p.lse && lane % 4 == 0 && work.first_row + row >= 0) p.lse[work.lse + row] = lse;
    }
  }
  SENNIT_DEVICE void write_output(const float (&factors)[2]) {
    write_result<T::kFormat>(p.results[0], control.work[item - 1], warp, output, factors);
    control.items.release(item - 1);
  }

  template <Stage Now>
  SENNIT_DEVICE void step() {
    if (Now != kInner) {
      mask.start(control.work[item], warp);
      control.kept[turns.worker].wait_full(item);
    }
    control.first.wait_full(n);

    Block scores[T::kBlocks];
    turns.take();
    Now == kOpening ? begin_products() : begin_products(output, weights);
    multiply_rows(scores, shared.kept_first, turns.worker, shared.first[n]);
    // Even a wait that ends at once takes time, which here passes under the first product.
    if (Now != kOpening) control.second.wait_full(n - 1), wgmma_fence(), add_values();
    turns.pass();

    float inverses[2];
    if (Now == kCrossing) write_lse(inverses);
    end_products<Now != kOpening>(scores);
    control.first.release(n);
    if (--tiles == 0) control.kept[turns.worker].release(item);
    cap(scores, p.cap_scale);
    mask.apply(scores, control.work[item], warp);
    mask.advance();
    if (Now != kInner) softmax.choose_shifts(scores, p.exp_scale);
    if (Now == kCrossing)
      pin_register(softmax.shifts[0]), pin_register(softmax.shifts[1]), control.second.hold_order(n - 1);

    if (Now != kOpening) {
      end_products(output, weights);
      control.second.release(n - 1);
    }
    if (Now == kInner) {
      softmax.add(weights, output, scores, p.exp_scale);
    } else {
      if (Now == kCrossing) write_output(inverses);
      softmax.start(weights, scores, p.exp_scale);
      clear(output);
    }
    ++n;
  }

  SENNIT_DEVICE void run() {
    tiles = control.wait_item(item);
    if (tiles < 0) return;
    turns.start();
    step<kOpening>();
    while (true) {
      while (tiles > 0) step<kInner>();
      tiles = control.wait_item(++item);
      if (tiles < 0) break;
      step<kCrossing>();
    }
    float inverses[2];
    control.second.wait_full(n - 1);
    begin_products(output, weights);
    add_values();
    write_lse(inverses);
    end_products(output, weights);
    write_output(inverses);
  }
};

template <class T>
SENNIT_DEVICE void forward(const PassParams& p) {
  await_inputs(p);
  run_block<T, ForwardShared<T>>(p, [&](auto& shared, int warp) { ForwardWorker<T>{shared, p, warp}.run(); });
}

template <Format F>
using Forward64 = Forward<F, 64, 64, kForwardRows64, kForwardStep, 4>;
template <Format F>
using Forward96 = Forward<F, 96, 96, kForwardRows, kForwardStep, 2>;
template <Format F>
using Forward128 = Forward<F, 128, 128, kForwardRows, kForwardStep, 2>;
template <Format F>
using Forward192 = Forward<F, 192, 128, kForwardRows, kForwardStep, 2>;
template <Format F>
using Forward256 = Forward<F, 256, 256, kForwardRows, kForwardStep256, 2>;

SENNIT_KERNEL(kThreeWorkers, 1) attention_forward_64_bf16(SENNIT_PARAMS(PassParams) p) { forward<Forward64<kBf16>>(p); }
SENNIT_KERNEL(kThreeWorkers, 1) attention_forward_64_fp16(SENNIT_PARAMS(PassParams) p) { forward<Forward64<kFp16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_forward_96_bf16(SENNIT_PARAMS(PassParams) p) { forward<Forward96<kBf16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_forward_96_fp16(SENNIT_PARAMS(PassParams) p) { forward<Forward96<kFp16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_forward_128_bf16(SENNIT_PARAMS(PassParams) p) { forward<Forward128<kBf16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_forward_128_fp16(SENNIT_PARAMS(PassParams) p) { forward<Forward128<kFp16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_forward_192_bf16(SENNIT_PARAMS(PassParams) p) { forward<Forward192<kBf16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_forward_192_fp16(SENNIT_PARAMS(PassParams) p) { forward<Forward192<kFp16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_forward_256_bf16(SENNIT_PARAMS(PassParams) p) { forward<Forward256<kBf16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_forward_256_fp16(SENNIT_PARAMS(PassParams) p) { forward<Forward256<kFp16>>(p); }

}  // namespace sennit::attention::hopper
