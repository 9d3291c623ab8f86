// The gradients of q, k, g and beta for one (chunk, head), from what the two scans left.
//
// Once e = b u and dv are known, the columns of S and of Z evolve independently, so a block takes 64 key channels and
// replays both from their checkpoints. With S' = S * decay, and Z as it reaches the token from the future:
//   backwards    later = Z^T e                         Z <- (Z + do q^T - dv k^T) * decay
//   forwards     read = S'^T do    erased = S'^T dv    S <- S' + e k^T
//   dq = read + <e, do> k          dk = later - erased + <e, do> q          db = <de, u>
//   da = sum_v (S * Z) as both enter the chunk, for its first token; then da <- da + k (later + erased) - q read
// Every term of da carries a decay, so it stays accurate when all of them are tiny. The token's own <e, do> q k, which
// carries none, would enter twice and cancel: it is left out. Starting afresh in each chunk keeps rounding from
// drifting. A scalar gate's dg is the sum over the channels, which finish.cu completes.
// All of it is a sum over the values, so heads with more than a block can hold take a second launch.
#include "delta_rule/portable/sequences.cuh"
#include "delta_rule/portable/slab.cuh"
#include "primitives/barrier.cuh"

namespace sennit::delta_rule::portable {

template <int Width>
struct GradientShared {
  float d_o[kPortableStep][Width];
  float e[kPortableStep][Width];
  float dv[kPortableStep][Width];
  float q[kPortableStep][kPortableLines];
  float k[kPortableStep][kPortableLines];
  float decay[kPortableStep][kPortableLines];
  float read[kPortableStep][kPortableLines];
  float erased[kPortableStep][kPortableLines];
  float da[kPortableStep][kPortableLines];
  float later[kPortableChunk][kPortableLines];
};

template <int Width, bool ScalarGate>
struct Gradients {
  using State = Slab<Width>;
  using Stage = Staging<Width>;
  static_assert(sizeof(GradientShared<Width>) == Width * kPortableThreadBytes + kPortableGradientBytes);
  static constexpr int kRun = Stage::kAcross;
  using RawGate = GateRun<kRun, ScalarGate>;

  // What a thread keeps of the token that it staged, to finish that token's gradients.
  struct Kept {
    Gate gates[kRun];
    float own;  // <e, do>
  };

  const PortableGradientParams& p;
  const Recurrence& in;
  GradientShared<Width>& shared;
  int head, key_head, first_key;
  Span span;
  float bias[kRun];
  float rate;

  SENNIT_DEVICE Gradients(const PortableGradientParams& params, int chunk, int slab)
      : p(params), in(params.inputs), shared(shared_memory<GradientShared<Width>>()) {
    first_key = slab * kPortableLines;
    head = blockIdx.y;
    key_head = head / in.group;
    span = chunk_span(in, p.table, chunk);
    rate = fast_exp(load_or_zero(in.a_log, head));
#pragma unroll
    for (int i = 0; i < kRun; ++i) bias[i] = has_keys() ? RawGate::bias(in, head, key() + i) : 0.0f;
  }

  SENNIT_DEVICE int key() const { return first_key + Stage::across(); }
  SENNIT_DEVICE bool has_keys() const { return key() < in.key_size; }
  SENNIT_DEVICE int64_t pair(int token) const { return dense_index(in, span.batch, token, in.value_heads, head); }
  SENNIT_DEVICE int64_t chunk_head() const { return static_cast<int64_t>(span.first_chunk) * in.value_heads + head; }

  SENNIT_DEVICE int value() const { return p.first_value + Stage::along(); }

  // Both store a result, with the share of earlier values.
  SENNIT_DEVICE void put(void* base, int64_t index, int dtype, float x) const {
    store_float(base, index, dtype, p.first_value ? x + load_float(base, index, dtype) : x);
  }
  SENNIT_DEVICE void put(void* base, int64_t index, int dtype, float (&x)[kRun]) const {
    if (p.first_value) {
      Run<kRun> raw;
      float earlier[kRun];
      raw.fetch(base, index, dtype), raw.unpack(earlier, dtype);
#pragma unroll
      for (int i = 0; i < kRun; ++i) x[i] += earlier[i];
    }
    store_run(base, index, dtype, x);
  }

  SENNIT_DEVICE void load_checkpoint(State& state, const float* checkpoints) const {
    state.clear();
    state.load(checkpoints + chunk_head() * (in.key_size * in.value_size) + p.first_value * in.key_size + first_key,
               {in.key_size - first_key, in.value_size - p.first_value, 1, in.key_size});
  }

  // Threads past the chunk's end stage its last token again, which nothing reads. The backward sweep also writes dbeta.
  template <bool Backwards>
  SENNIT_DEVICE Kept stage(int first_token) const {
    const int t = Stage::token();
    const int token = min(first_token + t, span.end - 1);
    Run<8> raw_d_o;
    Run<kRun> raw_q, raw_k;
    RawGate raw_g;
    Element raw_beta;
    float u[8] = {}, de[8] = {}, norms[2];
    if (value() < in.value_size) {
      raw_d_o.fetch(p.d_o.data, row_index(p.d_o, span.batch, token, head) + value(), in.q.dtype);
      read_floats(u, p.errors + pair(token) * in.value_size + value());
      read_floats(de, p.d_errors + pair(token) * in.value_size + value());
    }
    if (has_keys()) {
      raw_q.fetch(in.q.data, row_index(in.q, span.batch, token, key_head) + key(), in.q.dtype);
      raw_k.fetch(in.k.data, row_index(in.k, span.batch, token, key_head) + key(), in.q.dtype);
      raw_g.fetch(in.g, span.batch, token, head, key());
    }
    read_floats(norms, p.norms + 2 * dense_index(in, span.batch, token, in.key_heads, key_head));
    raw_beta.fetch(in.beta.data, row_index(in.beta, span.batch, token, head), in.beta.dtype);

    float d_o[8], q[kRun], k[kRun], g[kRun], decay[kRun];
    raw_d_o.unpack(d_o, in.q.dtype);
    raw_q.unpack(q, in.q.dtype);
    raw_k.unpack(k, in.q.dtype);
    raw_g.unpack(g, in.g.dtype);
    const Activation b = activate_beta(raw_beta.value(in.beta.dtype), in.beta_ceiling);
    Kept kept = {};
    activate_gates(kept.gates, in, g, bias, rate);
#pragma unroll
    for (int i = 0; i < kRun; ++i) decay[i] = fast_exp(kept.gates[i].log_decay);

    write_floats(&shared.d_o[t][Stage::along()], d_o);
    write_scaled(&shared.e[t][Stage::along()], u, b.value);
    write_scaled(&shared.dv[t][Stage::along()], de, b.value);
    write_scaled(&shared.q[t][Stage::across()], q, norms[0] * in.scale);
    write_scaled(&shared.k[t][Stage::across()], k, norms[1]);
    write_floats(&shared.decay[t][Stage::across()], decay);

    if constexpr (Backwards) {
      if (first_key == 0) {
        const float d_beta = b.slope * Stage::sum(dot(u, de));
        if (Stage::leads() && first_token + t == token) put(p.d_beta.data, pair(token), p.d_beta.dtype, d_beta);
      }
    } else {
      kept.own = b.value * Stage::sum(dot(u, d_o));
    }
    return kept;
  }

  // Takes Z from the chunk's end to its start.
  SENNIT_DEVICE void sweep_backwards(State& z) const {
    const int length = span.end - span.start;
    for (int first = (length - 1) / kPortableStep * kPortableStep; first >= 0; first -= kPortableStep) {
      stage<true>(span.start + first);
      sync_block();
#pragma unroll 1
      for (int t = min(kPortableStep, length - first) - 1; t >= 0; --t) {
        typename State::Along along;
        typename State::Across across;
        State::read_along(along, shared.e[t]);
        const float later = z.project(along);
        State::read_along(along, shared.d_o[t]);
        State::read_across(across, shared.q[t]);
        z.add_outer(across, along);
        State::read_along(along, shared.dv[t]);
        State::read_across(across, shared.k[t]);
        z.subtract_outer(across, along);
        State::read_across(across, shared.decay[t]);
        z.scale_lines(across);
        if (State::leads()) shared.later[first + t][State::line(0)] = later;
      }
      sync_block();
    }
  }

  // Writes the staged token's gradients, and adds its shares to the thread's sums for dt_bias and A_log.
  // Returns its share of a scalar gate's dg.
  SENNIT_DEVICE float finish(const Kept& kept, int first, float (&d_bias)[kRun], float (&d_a_log)[kRun]) const {
    const int t = Stage::token();
    const int token = span.start + first + t;
    if (token >= span.end || !has_keys()) return 0.0f;
    float q[kRun], k[kRun], dq[kRun], dk[kRun], dg[kRun], erased[kRun];
    read_floats(q, &shared.q[t][Stage::across()]);
    read_floats(k, &shared.k[t][Stage::across()]);
    read_floats(dq, &shared.read[t][Stage::across()]);
    read_floats(dk, &shared.later[first + t][Stage::across()]);
    read_floats(dg, &shared.da[t][Stage::across()]);
    read_floats(erased, &shared.erased[t][Stage::across()]);
    float share = 0.0f;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      dq[i] = fmaf(kept.own, k[i], dq[i]);
      dk[i] = fmaf(kept.own, q[i], dk[i] - erased[i]);
      d_a_log[i] = fmaf(dg[i], kept.gates[i].a_log_slope, d_a_log[i]);
      dg[i] *= kept.gates[i].slope;
      d_bias[i] += dg[i];
      share += dg[i];
    }
    const int64_t index = pair(token) * in.key_size + key();
    put(p.head_dq, index, kFloat32, dq);
    put(p.head_dk, index, kFloat32, dk);
    if constexpr (!ScalarGate) put(p.dg, index, in.g.dtype, dg);
    return share;
  }

  SENNIT_DEVICE void write_gate_share(int first, float thread_share) const {
    const float share = Stage::sum(thread_share);
    const int token = span.start + first + Stage::token();
    if (token >= span.end || !Stage::leads()) return;
    put(p.gate_shares, pair(token) * count_key_slabs(in) + first_key / kPortableLines, kFloat32, share);
  }

  // Adds the sums of the 8 threads that staged each channel.
  SENNIT_DEVICE void write_partials(const float (&d_bias)[kRun], const float (&d_a_log)[kRun]) const {
    write_floats(&shared.q[Stage::token()][Stage::across()], d_bias);
    write_floats(&shared.k[Stage::token()][Stage::across()], d_a_log);
    sync_block();
    const int line = threadIdx.x;
    if (line >= min(kPortableLines, in.key_size - first_key)) return;
    float bias_sum = 0.0f, a_log_sum = 0.0f;
#pragma unroll
    for (int t = 0; t < kPortableStep; ++t) {
      bias_sum += shared.q[t][line];
      a_log_sum += shared.k[t][line];
    }
    float* partials = p.gate_partials + chunk_head() * 2 * in.key_size + first_key + line;
    put(partials, 0, kFloat32, bias_sum);
    put(partials, in.key_size, kFloat32, a_log_sum);
  }

  // Takes S from the chunk's start to its end. `da` is that of the first token, for the thread's own channel.
  SENNIT_DEVICE void sweep_forwards(State& s, float da) const {
    const int length = span.end - span.start;
    const int line = State::line(0);
    float d_bias[kRun] = {}, d_a_log[kRun] = {};
    for (int first = 0; first < length; first += kPortableStep) {
      const Kept kept = stage<false>(span.start + first);
      sync_block();
#pragma unroll 1
      for (int t = 0; t < min(kPortableStep, length - first); ++t) {
        typename State::Along along;
        typename State::Across across;
        State::read_across(across, shared.decay[t]);
        s.scale_lines(across);
        State::read_along(along, shared.d_o[t]);
        const float read = s.project(along);
        State::read_along(along, shared.dv[t]);
        const float erased = s.project(along);
        State::read_along(along, shared.e[t]);
        State::read_across(across, shared.k[t]);
        s.add_outer(across, along);
        const float change = across[0] * (shared.later[first + t][line] + erased) - shared.q[t][line] * read;
        if (State::leads()) {
          shared.read[t][line] = read;
          shared.erased[t][line] = erased;
          shared.da[t][line] = da;
        }
        da += change;
      }
      sync_block();
      const float share = finish(kept, first, d_bias, d_a_log);
      if constexpr (ScalarGate) write_gate_share(first, share);
    }
    write_partials(d_bias, d_a_log);
  }

  SENNIT_DEVICE void run() const {
    State z, s;
    load_checkpoint(z, p.d_checkpoints);
    sweep_backwards(z);
    load_checkpoint(s, p.checkpoints);
    typename State::Across sums;
#pragma unroll
    for (int r = 0; r < 4; ++r) sums[r] = dot(s.at[r], z.at[r]);
    sweep_forwards(s, State::gather(sums));
  }
};

template <int Width, bool ScalarGate = false>
SENNIT_DEVICE void gradients(const PortableGradientParams& p) {
  const unsigned slabs = count_key_slabs(p.inputs);
  const int chunk = blockIdx.x / slabs;
  if (chunk < total_chunks(p.inputs, p.table)) Gradients<Width, ScalarGate>(p, chunk, blockIdx.x % slabs).run();
}

}  // namespace sennit::delta_rule::portable

using sennit::delta_rule::PortableGradientParams;
using sennit::delta_rule::portable::gradients;

// The number in a name is the most values that the kernel takes, and its threads.
SENNIT_KERNEL(64, 4) portable_gradients_64(SENNIT_PARAMS(PortableGradientParams) p) { gradients<64>(p); }
SENNIT_KERNEL(128, 3) portable_gradients_128(SENNIT_PARAMS(PortableGradientParams) p) { gradients<128>(p); }
SENNIT_KERNEL(256, 1) portable_gradients_256(SENNIT_PARAMS(PortableGradientParams) p) { gradients<256>(p); }
SENNIT_KERNEL(128, 3) portable_scalar_gradients_128(SENNIT_PARAMS(PortableGradientParams) p) {
  gradients<128, true>(p);
}
SENNIT_KERNEL(256, 1) portable_scalar_gradients_256(SENNIT_PARAMS(PortableGradientParams) p) {
  gradients<256, true>(p);
}
