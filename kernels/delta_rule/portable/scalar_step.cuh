// Takes a slab through 8 tokens at once, where each token has one decay d for the whole state.
//
// Such a decay commutes with every product, so all 8 tokens probe the state as it enters the step. What they owe to
// each other follows from their overlaps <k_i, k_j> and <q_i, k_j>, by a recurrence on single numbers. A step thus
// waits for one round of sums across lanes, and not for one after each token, which is what bounds a call with too few
// heads to fill the GPU. For the same reason a block holds only a quarter as many lines as it has threads.
#pragma once

#include "delta_rule/portable/slab.cuh"
#include "primitives/barrier.cuh"

namespace sennit::delta_rule::portable {

// The staged tokens. Those past the sequence's end are zeros with a decay of 1.
template <int Width>
struct alignas(16) ScalarStep {
  static constexpr bool kScalarGate = true;
  static constexpr int kWidth = Width;
  static constexpr int kHeight = Width / kPortableScalarThreadsToLine;
  using State = Slab<Width, kHeight>;
  using Along = typename State::Along;
  using Numbers = float[kPortableStep];

  float q[kPortableStep][Width];
  float k[kPortableStep][Width];
  float source[kPortableStep][kHeight];
  float result[kPortableStep][kHeight];
  float error[kPortableStep][kHeight];
  Numbers overlaps[kPortableStep];  // [j][i] is <k_j, q_i> for i >= j, and <k_j, k_i> for i < j
  Numbers decay;
  Numbers b;

  // Shows each token's q and k to `visit`. Meanwhile the threads of lines 4j to 4j + 3 find row j of the overlaps.
  template <class Visit>
  SENNIT_DEVICE void probe(Visit visit) {
    const int group = State::line(0) / 4, j = group % kPortableStep;
    Along key_j, query, key;
    Numbers row;
    State::read_along(key_j, k[j]);
#pragma unroll
    for (int i = 0; i < kPortableStep; ++i) {
      State::read_along(query, q[i]);
      State::read_along(key, k[i]);
      visit(i, query, key);
      const float with_query = dot(key_j, query), with_key = dot(key_j, key);
      row[i] = sum_lanes<State::kGroups, 32>(i >= j ? with_query : with_key);
    }
    if (group == j && threadIdx.x % 32 < State::kGroups) write_floats(overlaps[j], row);
    sync_block();
  }

  // Adds each token's vector to the thread's lines. `weights` are those of its own line.
  static SENNIT_DEVICE void add(State& state, const Numbers& weights, const float (&vectors)[kPortableStep][Width]) {
#pragma unroll
    for (int i = 0; i < kPortableStep; ++i) {
      Along along;
      typename State::Across across;
      State::read_along(along, vectors[i]);
      State::spread(across, weights[i]);
      state.add_outer(across, along);
    }
  }

  SENNIT_DEVICE void keep(const Numbers& errors, const Numbers& results) {
    if (!State::leads()) return;
#pragma unroll
    for (int i = 0; i < kPortableStep; ++i) {
      error[i][State::line(0)] = errors[i];
      result[i][State::line(0)] = results[i];
    }
  }

  // After token i the state is `kept` times the one that entered, plus written_j k_j for each j <= i.
  SENNIT_DEVICE void forward(State& state) {
    Numbers recalled, read, written, errors, o;
    probe([&](int i, const Along& query, const Along& key) {
      recalled[i] = state.project(key);
      read[i] = state.project(query);
    });
    float kept = 1.0f;
#pragma unroll
    for (int i = 0; i < kPortableStep; ++i) {
      kept *= decay[i];
      errors[i] = fmaf(-kept, recalled[i], source[i][State::line(0)]);
      o[i] = kept * read[i];
#pragma unroll
      for (int j = 0; j < i; ++j) {
        written[j] *= decay[i];
        errors[i] = fmaf(-overlaps[i][j], written[j], errors[i]);
        o[i] = fmaf(overlaps[j][i], written[j], o[i]);
      }
      written[i] = b[i] * errors[i];
      o[i] = fmaf(overlaps[i][i], written[i], o[i]);
    }
    state.scale_lines({kept, kept, kept, kept});
    add(state, written, k);
    keep(errors, o);
  }

  // Before token j the state is `kept` times the one that entered, plus read_i q_i + erased_i k_i for each i >= j.
  SENNIT_DEVICE void reverse(State& state) {
    Numbers recalled, read, erased, errors, dv;
    probe([&](int i, const Along&, const Along& key) { recalled[i] = state.project(key); });
    float kept = 1.0f;
#pragma unroll
    for (int j = kPortableStep - 1; j >= 0; --j) {
      read[j] = source[j][State::line(0)];
      errors[j] = fmaf(overlaps[j][j], read[j], kept * recalled[j]);
#pragma unroll
      for (int i = kPortableStep - 1; i > j; --i) {
        errors[j] = fmaf(overlaps[i][j], erased[i], fmaf(overlaps[j][i], read[i], errors[j]));
      }
      dv[j] = b[j] * errors[j];
      erased[j] = -dv[j];
      kept *= decay[j];
#pragma unroll
      for (int i = j; i < kPortableStep; ++i) {
        read[i] *= decay[j];
        erased[i] *= decay[j];
      }
    }
    state.scale_lines({kept, kept, kept, kept});
    add(state, read, q);
    add(state, erased, k);
    keep(errors, dv);
  }
};

}  // namespace sennit::delta_rule::portable
