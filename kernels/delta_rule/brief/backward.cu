// The backward of a packed batch's brief sequences. It finds P, A and u again, and then
//   de_j = sum over i of P_ij dO_i - A_ij dv_i      dv = b de      db = <de, u>
//   dP_ij = <dO_i, e_j>      dA_ij = -<dv_i, e_j>
// The gradient of a token's log decay adds up the paths that cross it: all that have left earlier tokens, less those
// that have arrived at them.
#include "delta_rule/brief/states.cuh"
#include "primitives/atomic.cuh"

namespace sennit::delta_rule::brief {

enum Share { kOfStep, kOfDecay };

// Adds up a number for each token over a warp, and over the slices.
template <class Form>
struct WarpShares {
  Tokens& totals;
  bool adds;
  float kept[kUnrolledTokens];

  SENNIT_DEVICE WarpShares(const Sequence<Form>& s, Share of, int first)
      : totals(s.tokens.shares[of][threadIdx.x / 32]), adds(first > 0) {}

  SENNIT_DEVICE void add(int token, float x) {
    if constexpr (Form::kUnrolled) {
      kept[token] = x;
    } else {
      store(token, sum_lanes<1, 32>(x), threadIdx.x % 32 == 0);
    }
  }

  // Lanes trade halves of what they kept, until each has one token.
  SENNIT_DEVICE void finish() {
#pragma unroll
    for (int half = kUnrolledTokens / 2; Form::kUnrolled && half > 0; half /= 2) {
      const bool upper = threadIdx.x & 4 * half;
#pragma unroll
      for (int n = 0; n < half; ++n)
        kept[n] = (upper ? kept[n + half] : kept[n]) + shuffle_xor(upper ? kept[n] : kept[n + half], 4 * half);
    }
    if (Form::kUnrolled) store(threadIdx.x % 32 / 4, sum_lanes<1, 4>(kept[0]), threadIdx.x % 4 == 0);
  }

  SENNIT_DEVICE void store(int token, float x, bool leads) {
    if (leads) totals[token] = adds ? totals[token] + x : x;
  }
};

// dv, and a slice's shares of db, dP and dA.
template <class Form>
SENNIT_DEVICE void differentiate_values(const Sequence<Form>& s, int first) {
  const BriefParams& p = s.p;
  const Recurrence& in = s.in;
  const int value = first + threadIdx.x;
  const bool exists = value < in.value_size;
  sync_block();
  s.for_runs([&](int token, int column) {
    const auto fetch = [&](const TokenRows& rows) {
      return s.fetch(rows, s.head, token, first + column, in.value_size, kBFloat16);
    };
    const Run<8> v = fetch(in.v), d_o = fetch(p.d_o);
    s.stage(kErrors, token, column, v, kBFloat16, 1.0f), s.stage(kOutputGradients, token, column, d_o, kBFloat16, 1.0f);
  });
  sync_block();
  s.solve([](int, float) {});
  const float* from_state = nullptr;
  if (p.d_final_state && exists) {
    const States<Form> states(s);
    states.record_values(kWritten, kWrites, value), states.read(states.values, states.keys, value);
    from_state = states.values.row(kFromState, 0) + value;
  }
  const Column<Form> d_o = s.column(kOutputGradients);
  Column<Form> d_v = s.column(kWrites);
  WarpShares<Form> db(s, kOfStep, first);
  uint16_t* dv = p.result + s.pair_index(0) * in.value_size + value;
#pragma unroll Form::kOuter
  for (int j = s.count() - 1; j >= 0; --j) {
    float de =
        fmaf(s.pairs(kScores, j)[j].at[0], d_o[j], from_state && j < s.length ? from_state[j * in.value_size] : 0.0f);
#pragma unroll Form::kInner
    for (int i = j + 1; i < s.count(); ++i) {
      const Pair score = s.pairs(kScores, i)[j];
      de = fmaf(-score.at[1], d_v[i], fmaf(score.at[0], d_o[i], de));
    }
    const float x = s.tokens.b[j] * de;
    d_v.set(j, x);
    if (exists && j < s.length) dv[j * in.value_heads * in.value_size] = pack_bf16(x, 0.0f);
    db.add(j, de * s.own(kErrors, j));
  }
  db.finish();
  if (p.last_state) {
    const States<Form> states(s);
    states.record_values(kRead, kOutputGradients, value), states.record_values(kRecalled, kWrites, value, -1.0f);
  }
  sync_block();
  s.template add_pairs<kScoreGradients>(kWrites, first, in.value_size);
}

template <class Form>
SENNIT_DEVICE void add_gate_partials(const Sequence<Form>& s, int column, int width, float bias, float a_log) {
  if (!s.p.gate_partials) return;
  float* own = s.p.gate_partials + (int64_t(blockIdx.x) * s.in.value_heads + s.head) * 2 * width + column;
  own[0] += bias, own[width] += a_log;
}

template <class Form>
SENNIT_DEVICE float* key_sums(const Sequence<Form>& s, int keys, int token) {
  return s.p.key_sums + ((s.block() * 2 + keys) * s.p.most + token) * s.in.key_size;
}

// A slice's dq and dk, before the norm's backward, and its da.
template <class Form>
SENNIT_DEVICE void differentiate_keys(const Sequence<Form>& s, int first) {
  const BriefParams& p = s.p;
  const Recurrence& in = s.in;
  const int channel = first + threadIdx.x;
  const bool exists = channel<in.key_size, adds = s.head> s.key_head * in.group;
  s.stage_keys(first);
  const float* from_state = nullptr;
  if (p.d_final_state && exists) {
    const States<Form> states(s);
    states.read(states.keys, states.values, channel);
    from_state = states.keys.row(kFromState, 0) + channel;
  }
  const float bias = Form::kScalar ? 0.0f : s.bias(channel), rate = Form::kScalar ? 0.0f : s.rate();
  float *dq = key_sums(s, 0, 0) + channel, *dk = key_sums(s, 1, 0) + channel;
  const Column<Form> queries = s.column(kQueries), keys = s.column(kKeys);
  WarpShares<Form> shares(s, kOfDecay, first);
  float da = 0.0f, d_bias = 0.0f, d_a_log = 0.0f;
#pragma unroll Form::kOuter
  for (int i = 0; i < s.count(); ++i, dq += in.key_size, dk += in.key_size) {
    const float q = queries[i], k = keys[i], level = s.level(i);
    const bool real = exists && i < s.length;
    Element g;
    if (!Form::kScalar && real) g.fetch(in.g.data, row_index(in.g, 0, s.start + i, s.head) + channel, in.g.dtype);
    const Pair* gradients = s.pairs(kScoreGradients, i);
    float read = 0.0f, recalled = 0.0f;
    float written = from_state && real ? from_state[i * in.key_size] * fast_exp2(s.level(s.length - 1) - level) : 0.0f;
#pragma unroll Form::kInner
    for (int j = 0; j < i; ++j) {
      const Pair d = gradients[j];
      const float key = keys[j] * (Form::kScalar ? 1.0f : fast_exp2(level - s.level(j)));
      read = fmaf(d.at[0], key, read), recalled = fmaf(d.at[1], key, recalled);
    }
#pragma unroll Form::kInner
    for (int later = i + 1; later < s.count(); ++later) {
      const Pair d = s.pairs(kScoreGradients, later)[i];
      const float both = fmaf(d.at[0], queries[later], d.at[1] * keys[later]);
      written = fmaf(both, Form::kScalar ? 1.0f : fast_exp2(s.level(later) - level), written);
    }
    const float diagonal = gradients[i].at[0];
    // Only this thread adds to them, so the order is fixed, and it need not wait for what they hold.
    const float own_dq = fmaf(diagonal, k, read), own_dk = fmaf(diagonal, q, recalled + written);
    if (real && adds) atomic_add(dq, own_dq), atomic_add(dk, own_dk);
    if (real && !adds) *dq = own_dq, *dk = own_dk;
    if constexpr (Form::kScalar) {
      shares.add(i, da);
    } else if (real) {
      const Gate gate = s.gate_of(g.value(in.g.dtype), bias, rate);
      store_float(p.dg.data, s.pair_index(i) * in.key_size + channel, p.dg.dtype, da * gate.slope);
      d_bias = fmaf(da, gate.slope, d_bias), d_a_log = fmaf(da, gate.a_log_slope, d_a_log);
    }
    da += k * (written - recalled) - q * read;
  }
  if (Form::kScalar) shares.finish();
  if (!Form::kScalar && exists) add_gate_partials(s, channel, in.key_size, d_bias, d_a_log);
}

// dbeta and a scalar gate's dg, with a token in each of the first threads.
template <class Form>
SENNIT_DEVICE void store_steps(const Sequence<Form>& s) {
  const int token = threadIdx.x;
  if (token >= s.length) return;
  const auto total = [&](Share of) {
    float sum = 0.0f;
    for (const Tokens& share : s.tokens.shares[of]) sum += share[token];
    return sum;
  };
  store_float(s.p.d_beta.data, s.pair_index(token), s.p.d_beta.dtype, total(kOfStep) * s.tokens.beta_slope[token]);
  if constexpr (Form::kScalar) {
    const float da = total(kOfDecay), dg = da * s.tokens.gate_slope[token];
    store_float(s.p.dg.data, s.pair_index(token), s.p.dg.dtype, dg);
    add_gate_partials(s, token, kBriefTokens, dg, da * s.tokens.a_log_slope[token]);
  }
}

// Takes dq and dk through the norm's backward.
template <class Form>
SENNIT_DEVICE void store_keys(const Sequence<Form>& s) {
  const Recurrence& in = s.in;
  s.for_runs([&](int token, int column) {
#pragma unroll 1
    for (int keys = 0; keys < 2; ++keys) {
      const float norm = (keys ? s.tokens.k_norm : s.tokens.q_norm)[token];
      float x[2][8], d[2][8] = {}, along = 0.0f;
      const auto exists = [&](int slice) { return token < s.length && column + slice * kBriefThreads < in.key_size; };
#pragma unroll
      for (int slice = 0; slice < 2; ++slice) {
        const int at = column + slice * kBriefThreads;
        if (exists(slice)) read_floats(d[slice], key_sums(s, keys, token) + at);
        s.fetch_keys(keys ? in.k : in.q, token, at).unpack(x[slice], kBFloat16);
        along += dot(x[slice], d[slice]);
      }
      along = in.normalize ? sum_lanes<1, 16>(along) * norm * norm : 0.0f;
      const int64_t row = (int64_t(s.start + token) * in.key_heads + s.key_head) * in.key_size;
#pragma unroll
      for (int slice = 0; slice < 2; ++slice) {
        if (!exists(slice)) continue;
        for (int c = 0; c < 8; ++c)
          d[slice][c] = fmaf(-along, x[slice][c], d[slice][c]) * (keys ? norm : norm * in.scale);
        store_run(keys ? s.p.dk : s.p.dq, row + column + slice * kBriefThreads, kBFloat16, d[slice]);
      }
    }
  });
}

template <class Form>
SENNIT_DEVICE void backward(const BriefParams& p) {
  const Recurrence& in = p.inputs;
  for_sequences<Form>(p, [&](Sequence<Form>& s) {
    s.find_norms();
#pragma unroll 1
    for (s.head = s.key_head * in.group; s.head < (s.key_head + 1) * in.group; ++s.head) {
      if (s.length > 0) {
        find_scores(s, true);
#pragma unroll 1
        for (int first = 0; first < in.value_size; first += kBriefThreads) differentiate_values(s, first);
#pragma unroll 1
        for (int first = 0; first < in.key_size; first += kBriefThreads) differentiate_keys(s, first);
      }
      sync_block();
      store_steps(s);
      if (p.last_state) States<Form>(s).write(kRead, kRecalled);
    }
    store_keys(s);
    sync_block();
  });
}

SENNIT_KERNEL(kBriefThreads, 6) gdn_brief_backward_8(SENNIT_PARAMS(BriefParams) p) { backward<FormOf<true, true>>(p); }
SENNIT_KERNEL(kBriefThreads, 6) gdn_brief_backward(SENNIT_PARAMS(BriefParams) p) { backward<FormOf<true, false>>(p); }
// Unrolled, it would spill more than that saves.
SENNIT_KERNEL(kBriefThreads, 6) kda_brief_backward(SENNIT_PARAMS(BriefParams) p) { backward<FormOf<false, false>>(p); }

}  // namespace sennit::delta_rule::brief
