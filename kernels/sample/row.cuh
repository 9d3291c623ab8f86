// A row's scores: its logits after the penalties and the bans. A warp reads a segment, and each lane a run of it.
#pragma once

#include "sample/params.cuh"
#include "tiles/runs.cuh"

namespace sennit::sample {

constexpr int kRun = kSegment / 32;
constexpr float kInfinity = __builtin_huge_valf();
constexpr float kLog2E = 1.44269504f;
constexpr float kLn2 = 0.69314718f;

using Scores = float[kRun];

SENNIT_DEVICE float setting(const DenseArray& array, int row, float usual) {
  return array.data ? load_float(array.data, row, array.dtype) : usual;
}

SENNIT_DEVICE int64_t integer(const DenseArray& array, int row, int64_t usual) {
  return array.data ? load_index(array.data, row, array.dtype) : usual;
}

// A larger number has a larger order, and NaN the largest.
SENNIT_DEVICE uint32_t order_of(float x) {
  const uint32_t bits = float_bits(x + 0.0f);
  return x != x ? ~0u : bits >> 31 ? ~bits : bits | 0x80000000u;
}

SENNIT_DEVICE float number_of(uint32_t order) { return bits_float(order >> 31 ? order & 0x7fffffffu : ~order); }

// Compares by the number, and then by `tie`.
SENNIT_DEVICE uint64_t rank_of(float x, uint32_t tie) { return uint64_t{order_of(x)} << 32 | tie; }

template <class T>
SENNIT_DEVICE T largest_in_warp(T x) {
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) x = max(x, shuffle_xor(x, bit));
  return x;
}

SENNIT_DEVICE float largest_of(const Scores& x) {
  float largest = x[0];
#pragma unroll
  for (int i = 1; i < kRun; ++i) largest = fmaxf(largest, x[i]);
  return largest;
}

// The warp's sum of 2^((x - top) scale).
SENNIT_DEVICE float mass_in_warp(const Scores& x, float top, float scale) {
  float mass = 0.0f;
#pragma unroll
  for (int i = 0; i < kRun; ++i) mass += fast_exp2((x[i] - top) * scale);
  return top == -kInfinity ? 0.0f : sum_lanes<1, 32>(mass);
}

struct Row {
  const SampleParams& p;
  const void* logits;
  const uint8_t* seen;  // null if it changes no score
  float temperature, repetition, presence;
  float scale;  // of scores, to base 2
  int banned_count;
  bool in_runs;

  SENNIT_DEVICE Row(const SampleParams& p, int row, int64_t slot) : p(p) {
    const int bytes = p.dtype == kFloat64 ? 8 : p.dtype == kFloat32 ? 4 : 2;
    logits = static_cast<const uint8_t*>(p.logits) + row * p.row_stride * bytes;
    in_runs = p.token_stride == 1 && p.dtype != kFloat64 && reinterpret_cast<uintptr_t>(logits) % 16 == 0;
    temperature = setting(p.temperature, row, 0.0f);
    repetition = setting(p.repetition_penalty, row, 1.0f);
    presence = setting(p.presence_penalty, row, 0.0f);
    scale = fminf(kLog2E / temperature, 1e30f);
    seen = repetition != 1.0f || presence != 0.0f ? p.seen + slot * p.slot_stride : nullptr;
    banned_count =
        p.banned_count && integer(p.positions, row, 0) < integer(p.banned_until, row, 0) ? p.banned_count : 0;
  }

  SENNIT_DEVICE static int first_token(int segment) { return segment * kSegment + threadIdx.x % 32 * kRun; }

  SENNIT_DEVICE bool is_whole(int first) const { return first + kRun <= p.vocabulary; }

  SENNIT_DEVICE void fetch(Run<kRun>& run, int segment) const {
    const int first = first_token(segment);
    if (in_runs && is_whole(first)) run.fetch(logits, first, p.dtype);
  }

  // Past the row's end they are -infinity.
  SENNIT_DEVICE void read_logits(Scores& x, const Run<kRun>& run, int segment) const {
    const int first = first_token(segment);
    if (in_runs && is_whole(first)) return run.unpack(x, p.dtype);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      x[i] = first + i < p.vocabulary ? load_float(logits, (first + i) * p.token_stride, p.dtype) : -kInfinity;
    }
  }

  SENNIT_DEVICE uint64_t read_marks(int first) const {
    if (p.seen_stride == 1 && reinterpret_cast<uintptr_t>(seen) % kRun == 0 && is_whole(first)) {
      return *reinterpret_cast<const uint64_t*>(seen + first);
    }
    uint64_t marks = 0;
#pragma unroll 1
    for (int i = 0; i < min(kRun, p.vocabulary - first); ++i)
      marks |= uint64_t{seen[(first + i) * p.seen_stride]} << 8 * i;
    return marks;
  }

  SENNIT_DEVICE void to_scores(Scores& x, int segment) const {
    const int first = first_token(segment);
    if (const uint64_t marks = seen ? read_marks(first) : 0) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const uint8_t mark = marks >> 8 * i;
        if (mark) x[i] = x[i] < 0.0f ? x[i] * repetition : x[i] / repetition;
        if (mark == kChosen) x[i] -= presence;
      }
    }
#pragma unroll 1
    for (int b = 0; b < banned_count; ++b) {
      const uint64_t place = static_cast<uint64_t>(integer(p.banned, b, 0)) - first;
      if (place >= kRun) continue;
#pragma unroll
      for (int i = 0; i < kRun; ++i) x[i] = place == i ? -kInfinity : x[i];
    }
  }

  // Calls `visit(segment, logits)` for the wanted ones of every `step`th segment. The next is on its way meanwhile.
  template <class Wanted, class Visit>
  SENNIT_DEVICE void walk(int segment, int step, Wanted wanted, Visit visit) const {
    const auto seek = [&](Run<kRun>& run, int from) {
      while (from < p.segments && !wanted(from)) from += step;
      if (from < p.segments) fetch(run, from);
      return from;
    };
    Run<kRun> run;
    for (segment = seek(run, segment); segment < p.segments;) {
      const Run<kRun> current = run;
      const int next = seek(run, segment + step);
      Scores x;
      read_logits(x, current, segment);
      visit(segment, x);
      segment = next;
    }
  }
};

}  // namespace sennit::sample
