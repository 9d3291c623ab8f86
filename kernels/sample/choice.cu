// Chooses a row's token from the summaries of its segments. A block owns a row, and nothing is sorted.
//
// Tokens are ranked by score and then by index, so each filter is a floor under the rank, and a pass over the row skips
// every segment whose top is below it.
//   top-k  A radix selection finds the k-th score. The k-th top bounds it, so about k segments are read.
//   min-p  Its floor follows from the row's top.
//   draw   Segments race, and then the winner's tokens: each runs with its mass over an exponential variate.
//   top-p  A token stands if those above it have less than top_p of the mass. If not, it becomes the floor of the next
//          draw. That takes 1 - ln(top_p) rounds on average.
// ops/sample/cpu.rs takes the same steps with the same variates.
#include "faults/checks.cuh"
#include "primitives/atomic.cuh"
#include "primitives/barrier.cuh"
#include "sample/row.cuh"
#include "tiles/lanes.cuh"

namespace sennit::sample {

constexpr int kWarps = kChoiceThreads / 32;

struct Shared {
  int counts[kWarps][kDigits];
  int totals[kDigits];
  uint64_t ranks[kWarps];
  float sums[2 * kWarps];
};
static_assert(sizeof(Shared) == kChoiceBytes);

SENNIT_DEVICE uint64_t largest_in_block(uint64_t rank) {
  uint64_t* ranks = shared_memory<Shared>().ranks;
  rank = largest_in_warp(rank);
  sync_block();
  if (threadIdx.x % 32 == 0) ranks[threadIdx.x / 32] = rank;
  sync_block();
  return largest_in_warp(ranks[threadIdx.x % 32]);
}

SENNIT_DEVICE float sum_in_block(float x) {
  float* sums = shared_memory<Shared>().sums;
  x = sum_lanes<1, 32>(x);
  sync_block();
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = x;
  sync_block();
  return sum_lanes<1, 32>(sums[threadIdx.x % 32]);
}

// The first `bytes` bytes of the k-th largest order, and then zeros. `each(count)` hands the thread's orders to
// `count`.
template <class Each>
SENNIT_DEVICE uint32_t kth_order(int k, int bytes, Each each) {
  Shared& shared = shared_memory<Shared>();
  int* counts = shared.counts[threadIdx.x / 32];
  const int lane = threadIdx.x % 32;
  uint32_t found = 0;
#pragma unroll 1
  for (int shift = 24; shift >= 32 - 8 * bytes; shift -= 8) {
    for (int digit = lane; digit < kDigits; digit += 32) counts[digit] = 0;
    sync_warp();
    each([&](uint32_t order) {
      if ((order ^ found) >> shift < kDigits) atomic_add(&counts[order >> shift & (kDigits - 1)], 1);
    });
    sync_block();
    if (threadIdx.x < kDigits) {
      int total = 0;
#pragma unroll
      for (const auto& of_warp : shared.counts) total += of_warp[threadIdx.x];
      shared.totals[threadIdx.x] = total;
    }
    sync_block();
    const auto totals = reinterpret_cast<const Vector<int, kDigits / 32>*>(shared.totals)[lane];
    int own = 0;
#pragma unroll
    for (const int total : totals.at) own += total;
    // Of the digits with fewer than k orders above them, the least is the one.
    int above = sum_after_lane(own);
    uint32_t least = 0;
#pragma unroll
    for (int i = kDigits / 32 - 1; i >= 0; --i) {
      if (above < k) least = static_cast<uint32_t>(kDigits - 1 - (kDigits / 32 * lane + i)) << 24 | above;
      above += totals.at[i];
    }
    least = largest_in_warp(least);
    found |= (kDigits - 1 - (least >> 24)) << shift;
    k -= least & 0xffffff;
  }
  return found;
}

// The finaliser of SplitMix64.
SENNIT_DEVICE uint64_t mixed(uint64_t x) {
  x += 0x9e3779b97f4a7c15u;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
  x = (x ^ x >> 27) * 0x94d049bb133111ebu;
  return x ^ x >> 31;
}

// The rank of a runner in the race that `key` names. The series keeps small variates exact, as those win.
SENNIT_DEVICE uint64_t race(uint64_t key, uint32_t runner, float mass) {
  if (!(mass > 0.0f)) return 0;
  const float u = (static_cast<uint32_t>(mixed(key + runner) >> 32) + 0.5f) * 0x1p-32f;
  const float time = u < 0x1p-6f ? u * (1.0f + u * (0.5f + u / 3.0f)) : -kLn2 * fast_log2(fmaxf(1.0f - u, 0x1p-25f));
  return rank_of(mass / time, runner);
}

struct Draw {
  const Row& row;
  float top;
  const float* tops;
  float* masses;  // of each segment's tokens above the floor, where the row's top has 1

  SENNIT_DEVICE float mass_of(float score, int token, uint64_t floor) const {
    return rank_of(score, token) >= floor ? fast_exp2((score - top) * row.scale) : 0.0f;
  }

  template <class Visit>
  SENNIT_DEVICE void walk_from(uint32_t order, Visit visit) const {
    const auto wanted = [&](int segment) { return order_of(tops[segment]) >= order; };
    row.walk(threadIdx.x / 32, kWarps, wanted, [&](int segment, Scores& x) {
      row.to_scores(x, segment);
      visit(segment, x);
    });
  }

  SENNIT_DEVICE float total_mass() const {
    float mass = 0.0f;
    for (int s = threadIdx.x; s < row.p.segments; s += kChoiceThreads) mass += masses[s];
    return sum_in_block(mass);
  }

  // Raises the floor of `masses`. No other thread may be reading this one's.
  SENNIT_DEVICE void weigh(uint64_t floor) const {
    for (int s = threadIdx.x; s < row.p.segments; s += kChoiceThreads) {
      if (order_of(tops[s]) < floor >> 32) masses[s] = 0.0f;
    }
    walk_from(floor >> 32, [&](int segment, const Scores& x) {
      float mass = 0.0f;
#pragma unroll
      for (int i = 0; i < kRun; ++i) mass += mass_of(x[i], Row::first_token(segment) + i, floor);
      mass = sum_lanes<1, 32>(mass);
      if (threadIdx.x % 32 == 0) masses[segment] = mass;
    });
    sync_block();
  }

  SENNIT_DEVICE uint32_t kth_score(int k) const {
    const auto each_top = [&](auto count) {
      for (int s = threadIdx.x; s < row.p.segments; s += kChoiceThreads) count(order_of(tops[s]));
    };
    const uint32_t bound = k <= row.p.segments ? kth_order(k, 2, each_top) : 0;
    const auto each_score = [&](auto count) {
      walk_from(bound, [&](int, const Scores& x) {
#pragma unroll
        for (const float score : x) {
          if (order_of(score) >= bound) count(order_of(score));
        }
      });
    };
    return kth_order(k, row.p.dtype == kBFloat16 && !row.seen ? 2 : 4, each_score);
  }

  // The rank of a token that is drawn from those above the floor.
  SENNIT_DEVICE uint64_t draw(uint64_t key, uint64_t floor) const {
    uint64_t best = 0;
    for (int s = threadIdx.x; s < row.p.segments; s += kChoiceThreads) best = max(best, race(key, ~s, masses[s]));
    const int segment = ~static_cast<uint32_t>(largest_in_block(best));

    // Eight warps each take one token of every run.
    const int place = threadIdx.x / 32, token = Row::first_token(segment) + place;
    float score = -kInfinity;
    if (place < kRun) {
      Run<kRun> run;
      Scores x;
      row.fetch(run, segment);
      row.read_logits(x, run, segment);
      row.to_scores(x, segment);
#pragma unroll
      for (int i = 0; i < kRun; ++i) score = i == place ? x[i] : score;
    }
    const uint64_t own = race(key, token, mass_of(score, token, floor));
    return largest_in_block(own == largest_in_block(own) ? rank_of(score, token) : 0);
  }

  SENNIT_DEVICE int token(int index, float top_p, float min_p) const {
    const SampleParams& p = row.p;
    const int64_t k = integer(p.top_k, index, 0);
    uint64_t key = mixed(mixed(integer(p.seeds, index, 0)) + integer(p.positions, index, 0));
    uint64_t floor = 0;
    if (k > 0 && k < p.vocabulary) weigh(floor = uint64_t{kth_score(k)} << 32);
    const float allowed = top_p < 1.0f ? top_p * total_mass() : 0.0f;
    if (min_p > 0.0f) weigh(floor = max(floor, rank_of(fminf(top, top + fast_log2(min_p) / row.scale), 0)));
    for (;; key = mixed(key)) {
      const uint64_t rank = draw(key, floor);
      if (top_p < 1.0f) {
        weigh(floor = rank + 1);
        const float above = total_mass();
        if (above > 0.0f && above >= allowed) continue;
      }
      return static_cast<int32_t>(rank);
    }
  }
};

// The kind is negative if all are in range.
SENNIT_DEVICE Fault judge(const Row& row, int index, float top_p, float min_p) {
  const auto bad = [&](int kind, float value) { return Fault{kind, index, float_bits(value), 0, 0}; };
  if (!(row.temperature >= 0.0f && row.temperature <= 1e30f)) return bad(kFaultTemperature, row.temperature);
  if (!(top_p >= 0.0f && top_p <= 1.0f)) return bad(kFaultTopP, top_p);
  if (!(min_p >= 0.0f && min_p <= 1.0f)) return bad(kFaultMinP, min_p);
  if (!(row.repetition >= 0x1p-126f && row.repetition < kInfinity)) return bad(kFaultRepetition, row.repetition);
  return bad(fabsf(row.presence) < kInfinity ? -1 : kFaultPresence, row.presence);
}

SENNIT_KERNEL(kChoiceThreads, 1) sample_choice(SENNIT_PARAMS(SampleParams) p) {
  const int index = blockIdx.x;
  const auto finish = [&](int token, float log_prob) {
    if (threadIdx.x != 0) return;
    p.tokens[index] = token;
    if (p.log_probs) p.log_probs[index] = log_prob;
  };
  const int64_t slot = checked_slot(p.faults, p.slots, p.rows, index, p.slot_count, p.faults.record != nullptr);
  if (slot < 0) return finish(slot == kFaultySlot ? -1 : 0, result_without(slot));
  const Summary* summaries = p.summaries + int64_t{index} * p.segments;
  const Row row(p, index, slot);
  const float top_p = setting(p.top_p, index, 1.0f), min_p = setting(p.min_p, index, 0.0f);

  uint64_t best = 0;
  for (int s = threadIdx.x; s < p.segments; s += kChoiceThreads) {
    best = max(best, rank_of(summaries[s].top, ~summaries[s].first));
  }
  best = largest_in_block(best);
  const float top = number_of(best >> 32);
  Fault fault = judge(row, index, top_p, min_p);
  if (fault.kind < 0 && !(fabsf(top) < kInfinity)) fault.kind = kFaultLogits;
  if (fault.kind >= 0) {
    if (threadIdx.x == 0 && p.faults.record) report(p.faults, fault);
    return finish(-1, kNaN);
  }

  int token = ~static_cast<uint32_t>(best);
  if (row.temperature > 0.0f) {
    float* tops = reinterpret_cast<float*>(&shared_memory<Shared>() + 1);
    float* masses = tops + p.segments;
    for (int s = threadIdx.x; s < p.segments; s += kChoiceThreads) {
      tops[s] = summaries[s].top;
      masses[s] = summaries[s].mass * fast_exp2((tops[s] - top) * row.scale);
    }
    sync_block();
    token = Draw{row, top, tops, masses}.token(index, top_p, min_p);
  }

  float log_prob = 0.0f;
  if (p.log_probs) {
    float largest = -kInfinity, sum = 0.0f;
    for (int s = threadIdx.x; s < p.segments; s += kChoiceThreads) largest = fmaxf(largest, summaries[s].logit_top);
    largest = number_of(largest_in_block(order_of(largest)));
    for (int s = threadIdx.x; s < p.segments; s += kChoiceThreads) {
      sum += summaries[s].logit_mass * fast_exp2((summaries[s].logit_top - largest) * kLog2E);
    }
    const float logit = load_float(row.logits, token * p.token_stride, p.dtype);
    log_prob = logit - largest - fast_log2(sum_in_block(sum)) * kLn2;
  }
  finish(token, log_prob);
  if (p.seen && threadIdx.x == 0) p.seen[slot * p.slot_stride + token * p.seen_stride] = kChosen;
}

}  // namespace sennit::sample
