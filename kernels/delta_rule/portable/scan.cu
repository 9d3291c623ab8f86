// Walks one (sequence, head) in fp32, 8 tokens at a time. A block holds some rows of the state [V, K], which need no
// others.
//   forward    S <- S * decay      u = v - S k     S <- S + b u k^T            o = S q
//   reverse    Z <- Z + do q^T     de = Z k        Z <- (Z - dv k^T) * decay   dv = b de
// Z is the gradient of S, and q includes the scale. Each scan leaves its error (u or de) and a checkpoint for every
// chunk, from which gradients.cu finds the rest. The inputs of the next 8 tokens are in flight while these are scanned.
#include "delta_rule/portable/channel_step.cuh"
#include "delta_rule/portable/scalar_step.cuh"
#include "delta_rule/portable/sequences.cuh"
#include "primitives/barrier.cuh"

namespace sennit::delta_rule::portable {

// `Step` holds the staged tokens in shared memory, and does their arithmetic.
template <class Step, bool Reverse>
struct Scan {
  using State = typename Step::State;
  using Stage = Staging<Step::kWidth, Step::kHeight>;
  using RawGate = GateRun<8, Step::kScalarGate>;
  static_assert(sizeof(Step) <= Step::kWidth * kPortableThreadBytes + kPortableScanBytes);

  // What one thread reads of one token.
  struct Fetched {
    Run<8> q, k;
    RawGate g;
    Run<Stage::kAcross> source;
    Element beta;
  };

  const PortableScanParams& p;
  const Recurrence& in;
  Step& shared;
  int sequence, head, key_head, first_value;
  Span span;
  float bias[8];
  float rate;

  SENNIT_DEVICE explicit Scan(const PortableScanParams& params)
      : p(params), in(params.inputs), shared(shared_memory<Step>()) {
    const unsigned slabs = (in.value_size + Step::kHeight - 1) / Step::kHeight;
    first_value = blockIdx.x % slabs * Step::kHeight;
    sequence = blockIdx.x / slabs;
    head = blockIdx.y;
    key_head = head / in.group;
    span = sequence_span(in, p.table, sequence);
    rate = fast_exp(load_or_zero(in.a_log, head));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      bias[i] = has_keys() ? RawGate::bias(in, head, Stage::along() + i) : 0.0f;
    }
  }

  SENNIT_DEVICE bool has_keys() const { return Stage::along() < in.key_size; }
  SENNIT_DEVICE int value() const { return first_value + Stage::across(); }
  SENNIT_DEVICE bool has_values() const { return value() < in.value_size; }
  SENNIT_DEVICE int64_t pair(int token) const { return dense_index(in, span.batch, token, in.value_heads, head); }

  // Where the block's rows start in entry `entry` of a stack of states.
  SENNIT_DEVICE int64_t state_index(int entry, const Lines& lines) const {
    return (static_cast<int64_t>(entry) * in.value_heads + head) * (in.key_size * in.value_size) +
           first_value * lines.line_stride;
  }
  SENNIT_DEVICE Lines state_lines() const {
    return {in.value_size - first_value, in.key_size, p.state_value_stride, p.state_key_stride};
  }

  SENNIT_DEVICE Fetched fetch(int first_token) const {
    Fetched raw;
    const int token = first_token + Stage::token();
    if (token < span.start || token >= span.end) return raw;
    if (has_keys()) {
      raw.q.fetch(in.q.data, row_index(in.q, span.batch, token, key_head) + Stage::along(), in.q.dtype);
      raw.k.fetch(in.k.data, row_index(in.k, span.batch, token, key_head) + Stage::along(), in.q.dtype);
      raw.g.fetch(in.g, span.batch, token, head, Stage::along());
    }
    if (has_values()) {
      raw.source.fetch(p.source.data, row_index(p.source, span.batch, token, head) + value(), in.q.dtype);
    }
    raw.beta.fetch(in.beta.data, row_index(in.beta, span.batch, token, head), in.beta.dtype);
    return raw;
  }

  SENNIT_DEVICE void stage(const Fetched& raw, int first_token) const {
    const int t = Stage::token();
    float q[8], k[8], g[8], source[Stage::kAcross];
    raw.q.unpack(q, in.q.dtype);
    raw.k.unpack(k, in.q.dtype);
    raw.source.unpack(source, in.q.dtype);
    raw.g.unpack(g, in.g.dtype);

    const float q_norm = in.normalize ? inverse_norm(Stage::sum(dot(q, q))) : 1.0f;
    const float k_norm = in.normalize ? inverse_norm(Stage::sum(dot(k, k))) : 1.0f;
    const float b = activate_beta(raw.beta.value(in.beta.dtype), in.beta_ceiling).value;
    Gate gates[8];
    activate_gates(gates, in, g, bias, rate);
    float decay[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) decay[i] = fast_exp(gates[i].log_decay);

    write_scaled(&shared.q[t][Stage::along()], q, q_norm * in.scale);
    write_scaled(&shared.k[t][Stage::along()], k, k_norm);
    if constexpr (!Step::kScalarGate) write_floats(&shared.decay[t][Stage::along()], decay);
    write_floats(&shared.source[t][Stage::across()], source);
    if (!Stage::leads()) return;
    shared.b[t] = b;

    const int token = first_token + t;
    if constexpr (Step::kScalarGate) shared.decay[t] = token < span.end ? decay[0] : 1.0f;
    if (first_value != 0 || token >= span.end) return;
    if constexpr (Reverse) {
      if (head != key_head * in.group) return;
      write_floats<2>(p.norms + 2 * dense_index(in, span.batch, token, in.key_heads, key_head), {q_norm, k_norm});
    } else {
      if (p.beta_active) p.beta_active[pair(token)] = b;
    }
  }

  SENNIT_DEVICE void advance(State& state, int count) const {
    if constexpr (!Step::kScalarGate) {
#pragma unroll 2
      for (int i = 0; i < count; ++i) shared.template advance<Reverse>(state, Reverse ? count - 1 - i : i);
    } else if constexpr (Reverse) {
      shared.reverse(state);
    } else {
      shared.forward(state);
    }
  }

  SENNIT_DEVICE void write_results(int first_token) const {
    const int t = Stage::token();
    if (first_token + t >= span.end || !has_values()) return;
    const int64_t index = pair(first_token + t) * in.value_size + value();
    float x[Stage::kAcross];
    read_floats(x, &shared.result[t][Stage::across()]);
    store_run(p.result, index, in.q.dtype, x);
    if (!p.errors) return;
    read_floats(x, &shared.error[t][Stage::across()]);
    write_floats(p.errors + index, x);
  }

  SENNIT_DEVICE void write_checkpoint(const State& state, int chunk) const {
    const Lines lines = {in.value_size - first_value, in.key_size, in.key_size, 1};
    if (p.checkpoints) state.store(p.checkpoints, state_index(chunk, lines), kFloat32, lines);
    if (!Reverse && chunk < p.intermediate_count) {
      state.store(p.intermediate_states, state_index(chunk, state_lines()), in.q.dtype, state_lines());
    }
  }

  SENNIT_DEVICE void run() const {
    constexpr int kStepsInChunk = kPortableChunk / kPortableStep;
    constexpr int kDirection = Reverse ? -1 : 1;
    const int steps = (span.end - span.start + kPortableStep - 1) / kPortableStep;
    int step = Reverse ? steps - 1 : 0;
    Fetched raw = fetch(span.start + step * kPortableStep);

    State state;
    state.clear();
    if (p.first_state) state.load(p.first_state + state_index(sequence, state_lines()), state_lines());

    for (; step >= 0 && step < steps; step += kDirection) {
      const int first_token = span.start + step * kPortableStep;
      const int count = min(kPortableStep, span.end - first_token);
      stage(raw, first_token);
      raw = fetch(first_token + kDirection * kPortableStep);
      const bool enters_chunk =
          Reverse ? step == steps - 1 || (step + 1) % kStepsInChunk == 0 : step % kStepsInChunk == 0;
      if (enters_chunk) write_checkpoint(state, span.first_chunk + step / kStepsInChunk);
      sync_block();
      advance(state, count);
      sync_block();
      write_results(first_token);
    }

    if (p.last_state) state.store(p.last_state, state_index(sequence, state_lines()), kFloat32, state_lines());
  }
};

}  // namespace sennit::delta_rule::portable

using sennit::delta_rule::PortableScanParams;
using namespace sennit::delta_rule::portable;

// The number in a name is the most keys that the kernel takes, and its threads.
SENNIT_KERNEL(64, 4) portable_forward_64(SENNIT_PARAMS(PortableScanParams) p) { Scan<ChannelStep<64>, false>(p).run(); }
SENNIT_KERNEL(128, 2) portable_forward_128(SENNIT_PARAMS(PortableScanParams) p) {
  Scan<ChannelStep<128>, false>(p).run();
}
SENNIT_KERNEL(256, 1) portable_forward_256(SENNIT_PARAMS(PortableScanParams) p) {
  Scan<ChannelStep<256>, false>(p).run();
}
SENNIT_KERNEL(64, 4) portable_reverse_64(SENNIT_PARAMS(PortableScanParams) p) { Scan<ChannelStep<64>, true>(p).run(); }
SENNIT_KERNEL(128, 2) portable_reverse_128(SENNIT_PARAMS(PortableScanParams) p) {
  Scan<ChannelStep<128>, true>(p).run();
}
SENNIT_KERNEL(256, 1) portable_reverse_256(SENNIT_PARAMS(PortableScanParams) p) {
  Scan<ChannelStep<256>, true>(p).run();
}
SENNIT_KERNEL(128, 3) portable_scalar_forward_128(SENNIT_PARAMS(PortableScanParams) p) {
  Scan<ScalarStep<128>, false>(p).run();
}
SENNIT_KERNEL(256, 1) portable_scalar_forward_256(SENNIT_PARAMS(PortableScanParams) p) {
  Scan<ScalarStep<256>, false>(p).run();
}
SENNIT_KERNEL(128, 3) portable_scalar_reverse_128(SENNIT_PARAMS(PortableScanParams) p) {
  Scan<ScalarStep<128>, true>(p).run();
}
SENNIT_KERNEL(256, 1) portable_scalar_reverse_256(SENNIT_PARAMS(PortableScanParams) p) {
  Scan<ScalarStep<256>, true>(p).run();
}
