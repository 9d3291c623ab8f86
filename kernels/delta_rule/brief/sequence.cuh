// What both passes do with a brief sequence, in fp32. With G the running sum of the log decay, and D = 2^(G_i - G_j):
//   P_ij = <q_i, k_j D>      A_ij = <k_i, k_j D>      u_i = v_i - sum over j < i of A_ij e_j      e_i = b_i u_i
// Threads own pairs of tokens for sums over the columns, and else one column each.
#pragma once

#include "delta_rule/brief/params.cuh"
#include "delta_rule/recurrence/inputs.cuh"
#include "primitives/barrier.cuh"
#include "tiles/fragment.cuh"
#include "tiles/lanes.cuh"

namespace sennit::delta_rule::brief {

using Tokens = float[kBriefTokens];
using Pair = Vector<float, 2>;

// Three matrices [most, kPitch] and two squares of pairs follow it.
struct alignas(16) Fixed {
  Tokens q_norm, k_norm, b, beta_slope;
  Tokens level, gate_slope, a_log_slope;  // of a scalar gate
  Tokens shares[2][kBriefThreads / 32];   // each warp's part of db, and of a scalar gate's da
};
static_assert(sizeof(Fixed) <= kBriefFixedBytes);

constexpr int kPitch = kBriefThreads + 4;

// What the three matrices hold in a slice of the channels, and in one of the values.
enum Matrix { kQueries, kKeys, kLevels, kOutputGradients = 0, kErrors, kWrites };

// The squares have P and A, and their gradients. A scalar gate's D is part of both.
enum Square { kScores, kScoreGradients };

template <bool Scalar, bool Unrolled>
struct FormOf {
  static constexpr bool kScalar = Scalar, kUnrolled = Unrolled;
  static constexpr int kOuter = Unrolled ? kUnrolledTokens : 1, kInner = Unrolled ? kUnrolledTokens : 2;
};

// A thread's own column of a matrix. Unrolled loops keep it in registers too, since shared memory would bound them.
template <class Form>
class Column {
 public:
  SENNIT_DEVICE explicit Column(float& first) : first_(&first) {
#pragma unroll
    for (int token = 0; Form::kUnrolled && token < kUnrolledTokens; ++token) kept_[token] = first_[token * kPitch];
  }
  SENNIT_DEVICE float operator[](int token) const { return Form::kUnrolled ? kept_[token] : first_[token * kPitch]; }
  SENNIT_DEVICE void set(int token, float x) {
    first_[token * kPitch] = x;
    if (Form::kUnrolled) kept_[token] = x;
  }

 private:
  float* first_;
  float kept_[kUnrolledTokens];
};

template <class Form>
struct Sequence {
  const BriefParams& p;
  const Recurrence& in;
  Fixed& tokens;
  int number, start, length, key_head, head;

  SENNIT_DEVICE int room() const { return Form::kUnrolled ? kUnrolledTokens : p.most; }
  // The tokens that the loops visit. Past the sequence's end q, k, v and dO are zeros.
  SENNIT_DEVICE int count() const { return Form::kUnrolled ? kUnrolledTokens : length; }

  SENNIT_DEVICE float* row(Matrix matrix, int token) const {
    return reinterpret_cast<float*>(&tokens + 1) + (matrix * room() + token) * kPitch;
  }
  SENNIT_DEVICE float& own(Matrix matrix, int token) const { return row(matrix, token)[threadIdx.x]; }
  SENNIT_DEVICE Column<Form> column(Matrix matrix) const { return Column<Form>(own(matrix, 0)); }
  SENNIT_DEVICE Pair* pairs(Square square, int i) const {
    return reinterpret_cast<Pair*>(row(kLevels, room())) + (square * room() + i) * room();
  }
  SENNIT_DEVICE int64_t block() const { return int64_t(blockIdx.x) * gridDim.y + blockIdx.y; }
  SENNIT_DEVICE int64_t pair_index(int token) const { return int64_t(start + token) * in.value_heads + head; }

  // Sixteen threads take a token, and each 8 columns of every slice. Tokens past the end are visited too.
  template <class Visit>
  SENNIT_DEVICE void for_runs(Visit visit) const {
#pragma unroll 1
    for (int first = 0; first < count(); first += 8) visit(first + threadIdx.x / 16, threadIdx.x % 16 * 8);
  }

  SENNIT_DEVICE Run<8> fetch(const TokenRows& rows, int of_head, int token, int column, int size, int dtype) const {
    Run<8> run;
    if (token < length && column < size)
      run.fetch(rows.data, row_index(rows, 0, start + token, of_head) + column, dtype);
    return run;
  }
  SENNIT_DEVICE Run<8> fetch_keys(const TokenRows& rows, int token, int column) const {
    return fetch(rows, key_head, token, column, in.key_size, kBFloat16);
  }

  SENNIT_DEVICE void stage(Matrix matrix, int token, int column, const Run<8>& run, int dtype, float factor) const {
    float x[8];
    run.unpack(x, dtype);
    for (float& element : x) element *= factor;
    write_floats(row(matrix, token) + column, x);
  }

  SENNIT_DEVICE void find_norms() const {
    for_runs([&](int token, int column) {
      float sums[2] = {};
#pragma unroll 1
      for (; in.normalize && column < in.key_size; column += kBriefThreads) {
        const Run<8> runs[2] = {fetch_keys(in.q, token, column), fetch_keys(in.k, token, column)};
        float x[8];
        for (int i = 0; i < 2; ++i) runs[i].unpack(x, kBFloat16), sums[i] += dot(x, x);
      }
      for (float& sum : sums) sum = in.normalize ? inverse_norm(sum_lanes<1, 16>(sum)) : 1.0f;
      if (threadIdx.x % 16 == 0) tokens.q_norm[token] = sums[0], tokens.k_norm[token] = sums[1];
    });
  }

  SENNIT_DEVICE Gate gate_of(float g, float bias, float rate) const {
    Gate gate[1];
    activate_gates<1>(gate, in, {g}, {bias}, rate);
    return gate[0];
  }
  SENNIT_DEVICE float rate() const { return fast_exp(load_or_zero(in.a_log, head)); }
  SENNIT_DEVICE float bias(int channel) const {
    return load_or_zero(in.dt_bias, Form::kScalar ? head : head * in.key_size + min(channel, in.key_size - 1));
  }

  // The first warp finds b and a scalar gate, with a token in each lane.
  SENNIT_DEVICE void find_steps() const {
    if (warp_index() > 0) return;
    const int token = threadIdx.x, at = start + min(token, length - 1);
    Element beta, g;
    beta.fetch(in.beta.data, row_index(in.beta, 0, at, head), in.beta.dtype);
    if constexpr (Form::kScalar) {
      g.fetch(in.g.data, row_index(in.g, 0, at, head), in.g.dtype);
      const Gate gate = gate_of(g.value(in.g.dtype), bias(0), rate());
      tokens.level[token] = sum_before_lane(gate.log_decay * kLog2E) + gate.log_decay * kLog2E;
      tokens.gate_slope[token] = gate.slope, tokens.a_log_slope[token] = gate.a_log_slope;
    }
    const Activation b = activate_beta(beta.value(in.beta.dtype), in.beta_ceiling);
    tokens.b[token] = b.value, tokens.beta_slope[token] = b.slope;
    if (p.beta_active && token < length) p.beta_active[pair_index(token)] = b.value;
  }

  // G in the thread's channel.
  SENNIT_DEVICE float level(int token) const { return Form::kScalar ? tokens.level[token] : own(kLevels, token); }

  // Leaves q with its norm and the scale, k with its norm, and KDA's G.
  SENNIT_DEVICE void stage_keys(int first) const {
    sync_block();
    for_runs([&](int token, int column) {
      const Run<8> q = fetch_keys(in.q, token, first + column), k = fetch_keys(in.k, token, first + column);
      if (!Form::kScalar) {
        stage(kLevels, token, column, fetch(in.g, head, token, first + column, in.key_size, in.g.dtype), in.g.dtype,
              1.0f);
      }
      stage(kQueries, token, column, q, kBFloat16, tokens.q_norm[token] * in.scale);
      stage(kKeys, token, column, k, kBFloat16, tokens.k_norm[token]);
    });
    sync_block();
    if constexpr (!Form::kScalar) {
      const float own_bias = bias(first + threadIdx.x), own_rate = rate();
      float sum = 0.0f;
#pragma unroll Form::kInner
      for (int i = 0; i < count(); ++i)
        own(kLevels, i) = sum += gate_of(own(kLevels, i), own_bias, own_rate).log_decay * kLog2E;
      sync_block();
    }
  }

  // Adds a slice's share to a square, on and below its diagonal. Two lanes take a pair of tokens. Row i of the first
  // matrix, and of `second`, meets row j of the middle one.
  template <Square To>
  SENNIT_DEVICE void add_pairs(Matrix second, int first, int size) const {
    const int all = count() * (count() + 1) / 2, columns = min(size - first, kBriefThreads), part = threadIdx.x % 2;
#pragma unroll 1
    for (int skipped = 16 * warp_index(); skipped < all; skipped += kBriefThreads / 2) {
      const int wanted = skipped + lane_index() / 2, n = min(wanted, all - 1);
      const float square = 8 * n + 2;
      const int i = (int(square * fast_rsqrt(square)) - 1) / 2, j = n - i * (i + 1) / 2;
      const float *left[2] = {row(kQueries, i), row(second, i)}, *right = row(kKeys, j);
      const float *later = row(kLevels, i), *earlier = row(kLevels, j);
      float sums[2] = {};
#pragma unroll 1
      for (int column = 16 * part; column < columns; column += 32) {
#pragma unroll
        for (int at = column; at < column + 16; at += 4) {
          float x[4], y[4];
          read_floats(y, right + at);
          if constexpr (To == kScores && !Form::kScalar) {
            float from[4];
            read_floats(x, later + at), read_floats(from, earlier + at);
            for (int c = 0; c < 4; ++c) y[c] *= fast_exp2(x[c] - from[c]);
          }
          for (int of = 0; of < 2; ++of) read_floats(x, left[of] + at), sums[of] += dot(x, y);
        }
      }
      float sum = (part ? sums[1] : sums[0]) + shuffle_xor(part ? sums[0] : sums[1], 1);
      if (Form::kScalar) sum *= fast_exp2(tokens.level[i] - tokens.level[j]);
      if (To == kScoreGradients) sum *= part ? -tokens.b[j] : tokens.b[j];
      float& entry = pairs(To, i)[j].at[part];
      if (wanted < all) entry = first ? entry + sum : sum;
    }
  }

  // Puts u in the place of v, and e in the third matrix, in the thread's column. It calls visit(token, o).
  template <class Visit>
  SENNIT_DEVICE void solve(Visit visit) const {
    Column<Form> errors = column(kErrors), writes = column(kWrites);
#pragma unroll Form::kOuter
    for (int i = 0; i < count(); ++i) {
      const Pair* scores = pairs(kScores, i);
      float u = errors[i], o = 0.0f;
#pragma unroll Form::kInner
      for (int j = 0; j < i; ++j) {
        const Pair score = scores[j];
        const float e = writes[j];
        o = fmaf(score.at[0], e, o), u = fmaf(-score.at[1], e, u);
      }
      const float e = tokens.b[i] * u;
      errors.set(i, u), writes.set(i, e);
      visit(i, fmaf(scores[i].at[0], e, o));
    }
  }
};

// Calls run(sequence) for each of the block's sequences.
template <class Form, class Run>
SENNIT_DEVICE void for_sequences(const BriefParams& p, Run run) {
  const Recurrence& in = p.inputs;
#pragma unroll 1
  for (int first = blockIdx.x; first < in.sequences; first += 32 * gridDim.x) {
    const int own = first + lane_index() * gridDim.x;
    const auto offset = [&](int i) {
      return load_offset(p.offsets.data, min(i, in.sequences), p.offsets.dtype, in.tokens);
    };
    const int start = offset(own), length = offset(own + 1) - start;
    uint32_t taken = ballot(own < in.sequences && length >= p.fewest && length <= p.most);
#pragma unroll 1
    for (int lane = 0; taken; ++lane, taken >>= 1) {
      if (!(taken & 1)) continue;
      Sequence<Form> sequence{p,
                              in,
                              shared_memory<Fixed>(),
                              int(first + lane * gridDim.x),
                              shuffle(start, lane),
                              shuffle(length, lane),
                              int(blockIdx.y),
                              0};
      run(sequence);
    }
  }
}

}  // namespace sennit::delta_rule::brief
