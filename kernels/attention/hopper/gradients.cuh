// The arithmetic that the backward's passes share. With c the softcap's slope, 1 - tanh^2, or else 1:
//   P = 2^(S scale - shift)      dS = P c (dP - delta)
#pragma once

#include "attention/hopper/feed.cuh"
#include "attention/hopper/mask.cuh"
#include "primitives/vote.cuh"

namespace sennit::attention::hopper {

// A value for each query, where queries are the rows of the scores, and where they are the columns.
struct RowValues {
  float values[2];

  SENNIT_DEVICE RowValues(const float* padded, int first_row) {
#pragma unroll
    for (int r = 0; r < 2; ++r) values[r] = padded[first_row + column_slot(row_of(2 * r))];
  }
  template <int End, int First = 0, class Visit>
  SENNIT_DEVICE void for_each(Visit visit) const {
    for_elements<End, First>([&](int b, int e) { visit(b, e, values[own_row(e)]); });
  }
};

struct ColumnValues {
  const float* slots;

  template <int End, int First = 0, class Visit>
  SENNIT_DEVICE void for_each(Visit visit) const {
    const auto* own = reinterpret_cast<const Vector<float, 4>*>(slots) + threadIdx.x % 4;
    Vector<float, 4> values;
    for_elements<End, First>([&](int b, int e) {
      if (e == 0) values = own[4 * b];
      visit(b, e, values.at[own_column(e)]);
    });
  }
};

// The same, fetched ahead. A load from shared memory takes hundreds of cycles while products run.
template <int Blocks>
struct FetchedValues {
  Block values[Blocks / 2];

  SENNIT_DEVICE explicit FetchedValues(const float* slots) {
    ColumnValues{slots}.for_each<Blocks>(
        [&](int b, int e, float value) { values[b / 2][b % 2 * 4 + own_column(e)] = value; });
    pin(values);
  }
  template <int End, int First = 0, class Visit>
  SENNIT_DEVICE void for_each(Visit visit) const {
    for_elements<End, First>([&](int b, int e) { visit(b, e, values[b / 2][b % 2 * 4 + own_column(e)]); });
  }
};

template <bool Bounds, int End, int First = 0, int Blocks, class Values>
SENNIT_DEVICE void weigh(Block (&scores)[Blocks], float scale, const Values& shifts) {
  shifts.template for_each<End, First>([&](int b, int e, float shift) {
    scores[b][e] = Bounds ? weight_of(scores[b][e], scale, shift) : fast_exp2(fmaf(scores[b][e], scale, -shift));
  });
}

// Takes S and dP of step n as two products in flight, and leaves P and dS in their place. Calls `done` when both have
// ended. As many weights are found before that as take the time of dP, and the rest among the arithmetic of dS.
template <bool Bounds, class T, class Values, class Done>
SENNIT_DEVICE void differentiate(Block (&scores)[T::kBlocks], Block (&slopes)[T::kBlocks], const PassParams& p,
                                 Control<T>& control, uint32_t n, const Mask<T::kStep, T::kKept>& mask,
                                 const Work& work, int row_block, const Values& shifts, const Values& deltas,
                                 Done done) {
  constexpr int kBlocks = T::kBlocks, kEarly = T::kValueSize == 64 ? kBlocks / 2 : kBlocks;
  end_products<1>(scores);
  if (__builtin_expect(p.cap_scale != 0.0f, 0)) {
    end_products(slopes);
    deltas.template for_each<kBlocks>([&](int b, int e, float delta) {
      const float capped = scores[b][e] = fast_tanh(scores[b][e] * p.cap_scale);
      slopes[b][e] = fmaf(slopes[b][e] - delta, fmaf(-capped, capped, 1.0f), delta);
    });
  }
  mask.apply(scores, work, row_block);
  weigh<Bounds, kEarly>(scores, p.exp_scale, shifts);
  pin(scores);
  control.first.hold_order(n);
  end_products(slopes);
  done();
  weigh<Bounds, kBlocks, kEarly>(scores, p.exp_scale, shifts);
  deltas.template for_each<kBlocks>(
      [&](int b, int e, float delta) { slopes[b][e] = scores[b][e] * (slopes[b][e] - delta); });
}

// Writes a warp's rows of dk (0) or dv (1), or leaves them in fp32 if they are one part of a sum.
template <Format F, int Blocks>
SENNIT_DEVICE void write_gradient(const PassParams& p, int which, const Work& work, int row_block,
                                  const Block (&x)[Blocks]) {
  const float factor = which == 0 ? p.scale : 1.0f;
  if (p.parts == 1) return write_result<F>(p.results[which], work, row_block, x, {factor, factor});
  const int size = p.results[which].size;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = work.first_row + 16 * row_block + row_of(2 * r), end = row < 0 ? 0 : size;
    const int64_t index = int64_t((work.first_token + row) * p.batch.key_heads + work.kept_head) * size;
    auto* pairs = reinterpret_cast<Vector<float, 2>*>(p.part_sums[which] + index) + lane_index() % 4;
#pragma unroll
    for (int i = 0; i < 2 * Blocks; ++i) {
      const float* pair = &x[i / 2][i % 2 * 4 + 2 * r];
      if (8 * i < end) pairs[4 * i] = {pair[0] * factor, pair[1] * factor};
    }
  }
}

// A whole kernel of the backward. It is compiled twice, so that only a call with a large shift pays for the weights'
// bound, which changes no bit of the other rows.
template <class T, class Shared, template <class, bool> class Worker>
SENNIT_DEVICE void run_backward(const PassParams& p) {
  await_inputs(p);
  int is_large = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < p.slot_count; i += blockDim.x) is_large |= p.large_shifts[i];
  // Taken from one lane, or the compiler would suspect all that follows of divergence.
  const bool bounds = shuffle(int(any_in_block(is_large)), 0);
  run_block<T, Shared>(p, [&](Shared& shared, int warp) {
    bounds ? Worker<T, true>{shared, p, warp}.run() : Worker<T, false>{shared, p, warp}.run();
  });
}

}  // namespace sennit::attention::hopper
