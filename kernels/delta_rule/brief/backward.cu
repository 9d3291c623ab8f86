// The backward of a packed batch's brief sequences. It finds P, A and u again, and then
//   de_j = sum over i of P_ij dO_i - A_ij dv_i      dv = b de      db = <de, u>
//   dP_ij = <dO_i, e_j>      dA_ij = -<dv_i, e_j>
// The gradient of a token's log decay adds up the paths that cross it: all that have left earlier tokens, less those
// that have arrived at them.
#include "delta_rule/brief/states.cuh"

namespace sennit::delta_rule::brief {

enum Share { kOfStep, kOfDecay };

template <bool Scalar>
SENNIT_DEVICE void add_share(const Sequence<Scalar>& s, Share of, int token, float x, int first) {
  x = sum_lanes<1, 32>(x);
  float& share = s.tokens.shares[of][threadIdx.x / 32][token];
  if (threadIdx.x % 32 == 0) share = first ? share + x : x;
}

// dv, and a slice's shares of db, dP and dA.
template <bool Scalar>
SENNIT_DEVICE void differentiate_values(const Sequence<Scalar>& s, int first) {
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
    const States<Scalar> states(s);
    states.record_values(kWritten, kWrites, value), states.read(states.values, states.keys, value);
    from_state = states.values.row(kFromState, 0) + value;
  }
  uint16_t* dv = p.result + s.pair_index(s.length - 1) * in.value_size + value;
#pragma unroll 1
  for (int j = s.length - 1; j >= 0; --j, dv -= in.value_heads * in.value_size) {
    float de = fmaf(s.pairs(kScores, j)[j].at[0], s.own(kOutputGradients, j),
                    from_state ? from_state[j * in.value_size] : 0.0f);
#pragma unroll 2
    for (int i = j + 1; i < s.length; ++i) {
      const Pair score = s.pairs(kScores, i)[j];
      de = fmaf(-score.at[1], s.own(kWrites, i), fmaf(score.at[0], s.own(kOutputGradients, i), de));
    }
    const float x = s.own(kWrites, j) = s.tokens.b[j] * de;
    if (exists) *dv = pack_bf16(x, 0.0f);
    add_share(s, kOfStep, j, de * s.own(kErrors, j), first);
  }
  if (p.last_state) {
    const States<Scalar> states(s);
    states.record_values(kRead, kOutputGradients, value), states.record_values(kRecalled, kWrites, value, -1.0f);
  }
  sync_block();
  s.template add_pairs<kScoreGradients>(kWrites, first, in.value_size);
}

template <bool Scalar>
SENNIT_DEVICE void add_gate_partials(const Sequence<Scalar>& s, int column, int width, float bias, float a_log) {
  if (!s.p.gate_partials) return;
  float* own = s.p.gate_partials + (int64_t(blockIdx.x) * s.in.value_heads + s.head) * 2 * width + column;
  own[0] += bias, own[width] += a_log;
}

template <bool Scalar>
SENNIT_DEVICE float* key_sums(const Sequence<Scalar>& s, int keys, int token) {
  return s.p.key_sums + ((s.block() * 2 + keys) * s.p.most + token) * s.in.key_size;
}

// A slice's dq and dk, before the norm's backward, and its da.
template <bool Scalar>
SENNIT_DEVICE void differentiate_keys(const Sequence<Scalar>& s, int first) {
  const BriefParams& p = s.p;
  const Recurrence& in = s.in;
  const int channel = first + threadIdx.x;
  const bool exists = channel<in.key_size, adds = s.head> s.key_head * in.group;
  s.stage_keys(first);
  const float* from_state = nullptr;
  if (p.d_final_state && exists) {
    const States<Scalar> states(s);
    states.read(states.keys, states.values, channel);
    from_state = states.keys.row(kFromState, 0) + channel;
  }
  const float bias = Scalar ? 0.0f : s.bias(channel), rate = Scalar ? 0.0f : s.rate();
  float *dq = key_sums(s, 0, 0) + channel, *dk = key_sums(s, 1, 0) + channel;
  float da = 0.0f, d_bias = 0.0f, d_a_log = 0.0f;
#pragma unroll 1
  for (int i = 0; i < s.length; ++i, dq += in.key_size, dk += in.key_size) {
    const float q = s.own(kQueries, i), k = s.own(kKeys, i), level = s.level(i);
    const float earlier_dq = adds && exists ? *dq : 0.0f, earlier_dk = adds && exists ? *dk : 0.0f;
    Element g;
    if (!Scalar && exists) g.fetch(in.g.data, row_index(in.g, 0, s.start + i, s.head) + channel, in.g.dtype);
    const Pair* gradients = s.pairs(kScoreGradients, i);
    float read = 0.0f, recalled = 0.0f;
    float written = from_state ? from_state[i * in.key_size] * fast_exp2(s.level(s.length - 1) - level) : 0.0f;
#pragma unroll 2
    for (int j = 0; j < i; ++j) {
      const Pair d = gradients[j];
      const float key = s.own(kKeys, j) * (Scalar ? 1.0f : fast_exp2(level - s.level(j)));
      read = fmaf(d.at[0], key, read), recalled = fmaf(d.at[1], key, recalled);
    }
#pragma unroll 2
    for (int later = i + 1; later < s.length; ++later) {
      const Pair d = s.pairs(kScoreGradients, later)[i];
      const float both = fmaf(d.at[0], s.own(kQueries, later), d.at[1] * s.own(kKeys, later));
      written = fmaf(both, Scalar ? 1.0f : fast_exp2(s.level(later) - level), written);
    }
    const float diagonal = gradients[i].at[0];
    if (exists) *dq = earlier_dq + fmaf(diagonal, k, read), *dk = earlier_dk + fmaf(diagonal, q, recalled + written);
    if constexpr (Scalar) {
      add_share(s, kOfDecay, i, da, first);
    } else if (exists) {
      const Gate gate = s.gate_of(g.value(in.g.dtype), bias, rate);
      store_float(p.dg.data, s.pair_index(i) * in.key_size + channel, p.dg.dtype, da * gate.slope);
      d_bias = fmaf(da, gate.slope, d_bias), d_a_log = fmaf(da, gate.a_log_slope, d_a_log);
    }
    da += k * (written - recalled) - q * read;
  }
  if (!Scalar && exists) add_gate_partials(s, channel, in.key_size, d_bias, d_a_log);
}

// dbeta and a scalar gate's dg, with a token in each of the first threads.
template <bool Scalar>
SENNIT_DEVICE void store_steps(const Sequence<Scalar>& s) {
  const int token = threadIdx.x;
  if (token >= s.length) return;
  const auto total = [&](Share of) {
    float sum = 0.0f;
    for (const Tokens& share : s.tokens.shares[of]) sum += share[token];
    return sum;
  };
  store_float(s.p.d_beta.data, s.pair_index(token), s.p.d_beta.dtype, total(kOfStep) * s.tokens.beta_slope[token]);
  if constexpr (Scalar) {
    const float da = total(kOfDecay), dg = da * s.tokens.gate_slope[token];
    store_float(s.p.dg.data, s.pair_index(token), s.p.dg.dtype, dg);
    add_gate_partials(s, token, kBriefTokens, dg, da * s.tokens.a_log_slope[token]);
  }
}

// Takes dq and dk through the norm's backward.
template <bool Scalar>
SENNIT_DEVICE void store_keys(const Sequence<Scalar>& s) {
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

template <bool Scalar>
SENNIT_DEVICE void backward(const BriefParams& p) {
  const Recurrence& in = p.inputs;
  for_sequences<Scalar>(p, [&](Sequence<Scalar>& s) {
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
      if (p.last_state) States<Scalar>(s).write(kRead, kRecalled);
    }
    store_keys(s);
    sync_block();
  });
}

SENNIT_KERNEL(kBriefThreads, 8) gdn_brief_backward(SENNIT_PARAMS(BriefParams) p) { backward<true>(p); }
SENNIT_KERNEL(kBriefThreads, 8) kda_brief_backward(SENNIT_PARAMS(BriefParams) p) { backward<false>(p); }

}  // namespace sennit::delta_rule::brief
