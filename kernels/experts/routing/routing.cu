// A router's scores and choice. A warp has one token, and two words of shared memory for each expert.
//   value = exp(logit - the largest logit), or sigmoid(logit)        weight = scale value / total
// The total is that of the chosen values with `normalize`, and else that of all for a softmax, and 1 for a sigmoid.
#include "experts/routing/params.cuh"
#include "tiles/activations.cuh"
#include "tiles/fragment.cuh"
#include "tiles/runs.cuh"

namespace sennit::experts::routing {
namespace {

// Keys order floats as unsigned integers, with NaN highest. These two lie below every float's.
constexpr uint32_t kTaken = 0, kBarred = 1;

SENNIT_DEVICE uint32_t key_of(float x) {
  const uint32_t bits = float_bits(x == 0.0f ? 0.0f : x);
  return x != x ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}
SENNIT_DEVICE float float_of(uint32_t key) { return bits_float(key >> 31 ? key & ~(1u << 31) : ~key); }

// Takes the first of the largest keys, and returns its place. A lane touches only every 32nd key.
SENNIT_DEVICE int take_best(uint32_t* keys, int count) {
  uint64_t best = 0;
#pragma unroll 4
  for (int i = lane_index(); i < count; i += 32) best = max(best, uint64_t{keys[i]} << 32 | ~static_cast<uint32_t>(i));
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) best = max(best, shuffle_xor(best, bit));
  const int place = ~static_cast<uint32_t>(best);
  if (place % 32 == lane_index()) keys[place] = kTaken;
  return place;
}

// A group counts as much as its two best experts together.
SENNIT_DEVICE void bar_groups(const RoutingParams& p, uint32_t* keys, uint32_t* group_keys) {
  const int size = p.experts / p.groups;
  sync_warp();
  for (int group = lane_index(); group < p.groups; group += 32) {
    uint32_t best = 0, second = 0;
    for (int i = group * size; i < (group + 1) * size; ++i)
      second = max(second, min(best, keys[i])), best = max(best, keys[i]);
    group_keys[group] = key_of(float_of(best) + float_of(second));
  }
  for (int k = 0; k < p.top_groups; ++k) take_best(group_keys, p.groups);
  sync_warp();
  for (int i = lane_index(); i < p.experts; i += 32) {
    if (group_keys[i / size] != kTaken) keys[i] = kBarred;
  }
  sync_warp();
}

struct Token {
  const RoutingParams& p;
  const int64_t number = int64_t{blockIdx.x} * (kRoutingThreads / 32) + threadIdx.x / 32;
  float largest = -__builtin_inff();

  template <class T>
  SENNIT_DEVICE T* words(int which) const {
    return &shared_memory<T>() + (threadIdx.x / 32 * 2 + which) * p.experts;
  }

  SENNIT_DEVICE float logit(int expert) const {
    return load_float(p.logits.data, number * p.experts + expert, p.logits.dtype);
  }

  // Calls visit(expert, logit, bias) for the lane's share, with many loads in flight.
  template <class Visit>
  SENNIT_DEVICE void survey(Visit visit) {
    constexpr int kBatch = 8;
    for (int first = lane_index(); first < p.experts; first += 32 * kBatch) {
      Element logits[kBatch], biases[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int expert = min(first + 32 * i, p.experts - 1);
        logits[i].fetch(p.logits.data, number * p.experts + expert, p.logits.dtype);
        if (p.bias.data) biases[i].fetch(p.bias.data, expert, p.bias.dtype);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + 32 * i >= p.experts) break;
        const float x = logits[i].value(p.logits.dtype);
        largest = fmaxf(largest, x);
        visit(first + 32 * i, x, biases[i].value(p.bias.dtype));
      }
    }
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) largest = fmaxf(largest, shuffle_xor(largest, bit));
  }

  SENNIT_DEVICE Activation value(int expert) const {
    if (p.sigmoid) return sigmoid(logit(expert));
    const float power = fast_exp(logit(expert) - largest);
    return {power, power};
  }

  // `chosen` is the lane's share of the chosen values.
  SENNIT_DEVICE float total(float chosen) const {
    if (p.normalize) return sum_lanes<1, 32>(chosen) + 1e-20f;
    if (p.sigmoid) return 1.0f;
    float all = 0.0f;
    for (int i = lane_index(); i < p.experts; i += 32) all += value(i).value;
    return sum_lanes<1, 32>(all);
  }
};

}  // namespace

SENNIT_KERNEL(kRoutingThreads, 1) experts_routing(SENNIT_PARAMS(RoutingParams) p) {
  Token token{p};
  if (token.number >= p.tokens) return;
  uint32_t *keys = token.words<uint32_t>(0), *spare = token.words<uint32_t>(1);
  token.survey([&](int i, float x, float bias) { keys[i] = key_of(p.sigmoid ? sigmoid(x).value + bias : x); });
  if (p.top_groups < p.groups) bar_groups(p, keys, spare);
  for (int k = 0; k < p.top_k; ++k) {
    const int expert = take_best(keys, p.experts);
    if (k % 32 == lane_index()) spare[k] = expert;
  }
  float chosen = 0.0f;
  for (int k = lane_index(); k < p.top_k; k += 32) chosen += token.value(spare[k]).value;
  const float total = token.total(chosen);
  for (int k = lane_index(); k < p.top_k; k += 32) {
    p.index[token.number * p.top_k + k] = spare[k];
    store_float(p.weights, token.number * p.top_k + k, p.logits.dtype, token.value(spare[k]).value / total * p.scale);
  }
}

SENNIT_KERNEL(kRoutingThreads, 1) experts_routing_backward(SENNIT_PARAMS(RoutingParams) p) {
  Token token{p};
  if (token.number >= p.tokens) return;
  float* d_weights = token.words<float>(0);
  uint32_t* is_chosen = token.words<uint32_t>(1);
  token.survey([&](int i, float, float) { d_weights[i] = 0.0f, is_chosen[i] = false; });
  sync_warp();
  float chosen = 0.0f, pull = 0.0f;
  for (int k = lane_index(); k < p.top_k; k += 32) {
    const int64_t expert = p.index[token.number * p.top_k + k];
    if (expert < 0 || expert >= p.experts) continue;
    const float d_weight = load_float(p.weights, token.number * p.top_k + k, p.logits.dtype);
    const float value = token.value(expert).value;
    d_weights[expert] = d_weight, is_chosen[expert] = true;
    chosen += value, pull += value * d_weight;
  }
  const float total = token.total(chosen);
  pull = sum_lanes<1, 32>(pull) / total;
  sync_warp();
  for (int i = lane_index(); i < p.experts; i += 32) {
    const bool in_total = p.normalize ? is_chosen[i] : !p.sigmoid;
    float gradient = 0.0f;
    if (in_total || is_chosen[i])
      gradient = token.value(i).slope / total * p.scale * (d_weights[i] - (in_total ? pull : 0.0f));
    store_float(p.d_logits, token.number * p.experts + i, p.logits.dtype, gradient);
  }
}

}  // namespace sennit::experts::routing
