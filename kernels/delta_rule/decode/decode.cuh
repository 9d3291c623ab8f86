// Takes 32 rows of one (sequence, head)'s state through its tokens, in registers. Rows need no others, so a head is
// spread over several blocks.
//
// With one token, a small batch waits for latency and a large one for the state's bytes. Both want the same: a thread
// issues every load, of the token and of its 128 bytes of state, before it waits for any.
#pragma once

#include "delta_rule/decode/forms.cuh"
#include "delta_rule/decode/layouts.cuh"
#include "primitives/grid.cuh"
#include "slots/null.cuh"

namespace sennit::delta_rule::decode {

template <int Width, template <int> class LayoutOf, class Form>
struct Decode {
  using Layout = LayoutOf<Width>;
  using Index = typename Form::Index;
  using Scalar = typename Form::Scalar;
  static_assert(sizeof(Token<Width>[2]) <= Width * kDecodeThreadBytes);

  // What a thread reads of one token: the key channel with its own number, and the value with its lane's.
  struct Fetched {
    Scalar q, k, g, v, beta;
  };

  const DecodeParams& p;
  const Recurrence& in;
  int sequence, head, key_head, first_value, batch, start, end;
  int entry;
  bool valid_offsets = true;

  SENNIT_DEVICE explicit Decode(const DecodeParams& params) : p(params), in(params.inputs) {
    first_value = blockIdx.x * kDecodeValues;
    head = blockIdx.y;
    sequence = p.first_sequence + blockIdx.z;
    // The product is exact, as a grid has fewer than 2^16 heads. It needs no jump, but costs a loop one register.
    if (Form::kOneToken) {
      key_head = static_cast<int>((head + 0.5f) * fast_reciprocal(static_cast<float>(in.group)));
    } else {
      key_head = in.group == 1 ? head : blockIdx.y / in.group;
    }
    batch = entry = sequence;
    start = 0;
    end = tokens();
  }

  SENNIT_DEVICE void check() {
    Integer first, last;
    if (packed()) first.fetch(p.offsets, sequence), last.fetch(p.offsets, sequence + 1);
    if (Form::kTuned) prefetch_state();
    const bool reports = blockIdx.x == 0 && head == 0;
    entry = checked_slot_or_null(p.faults, p.slots, in.sequences, sequence, p.slot_count, p.null_slot, reports);
    if (packed()) {
      valid_offsets = check_offsets(p.faults, p.offsets, in.sequences, in.tokens, reports && sequence == 0);
      batch = 0;
      start = first.low;
      end = last.low;
    }
  }

  // A large batch's checks then run while the state is on its way.
  SENNIT_DEVICE void prefetch_state() {
    if (!p.slots.data || in.sequences <= kWarpSlots) return;
    const int64_t slot = load_index(p.slots.data, sequence, p.slots.dtype);
    if (slot < 0 || slot >= p.slot_count) return;
    entry = slot;
    const int size = Form::state_dtype(p.initial_state) == kFloat32 ? 4 : 2;
    const Place from = place(p.initial_state, entry);
#pragma unroll
    for (int run = 0; run < 8; ++run)
      prefetch_line(static_cast<const uint8_t*>(p.initial_state.data) + from.index(run) * size);
  }

  SENNIT_DEVICE int tokens() const { return Form::kOneToken ? 1 : in.tokens; }
  SENNIT_DEVICE bool packed() const { return !Form::kOneToken && p.offsets.data; }
  SENNIT_DEVICE bool has_key(int key) const { return Form::kTuned || key < in.key_size; }
  SENNIT_DEVICE bool has_value(int value) const { return Form::kTuned || first_value + value < in.value_size; }
  SENNIT_DEVICE bool inside(int run, int i = 0) const {
    return has_key(Layout::key(run) + i * Layout::kKeysAdjoin) &&
           has_value(Layout::value(run) + i * !Layout::kKeysAdjoin);
  }

  // Where a thread's numbers lie in a stack of states.
  struct Place {
    int64_t first, key_stride, value_stride;

    SENNIT_DEVICE int64_t index(int run, int i = 0) const {
      return first + Layout::key_step(run) * key_stride + Layout::value_step(run) * value_stride +
             i * (Layout::kKeysAdjoin ? key_stride : value_stride);
    }
  };

  SENNIT_DEVICE Place place(const DecodeStates& states, int slot, int64_t further = 0) const {
    int64_t inner = Layout::kKeysAdjoin ? states.key_stride : states.value_stride;
    int64_t outer = Layout::kKeysAdjoin ? states.value_stride : states.key_stride;
    if (Form::kVectors) inner = 1;
    if (Form::kTuned) outer = kDecodeTunedSize;
    const int64_t key_stride = Layout::kKeysAdjoin ? inner : outer, value_stride = Layout::kKeysAdjoin ? outer : inner;
    const Index head_stride =
        Form::kTuned ? kDecodeTunedSize * kDecodeTunedSize : static_cast<Index>(states.head_stride);
    const Index within = head * head_stride + Layout::key(0) * static_cast<Index>(key_stride) +
                         (first_value + Layout::value(0)) * static_cast<Index>(value_stride);
    return {slot * states.entry_stride + further + within, key_stride, value_stride};
  }

  SENNIT_DEVICE void load(Runs& state) const {
    const void* data = p.initial_state.data;
    const int dtype = Form::state_dtype(p.initial_state);
    const Place from = place(p.initial_state, entry);
    if (!Form::kVectors) {
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        if (inside(i / 4, i % 4)) state[i / 4][i % 4] = load_float(data, from.index(i / 4, i % 4), dtype);
      }
    } else if (dtype == kFloat32) {
#pragma unroll
      for (int run = 0; run < 8; ++run) {
        if (inside(run)) read_floats(state[run], static_cast<const float*>(data) + from.index(run));
      }
    } else {
      const int narrow = dtype == kFloat16 ? kFloat16 : kBFloat16;
      Run<4> raw[8];
#pragma unroll
      for (int run = 0; run < 8; ++run) {
        if (inside(run)) raw[run].fetch(data, from.index(run), narrow);
      }
#pragma unroll
      for (int run = 0; run < 8; ++run) raw[run].unpack(state[run], narrow);
    }
  }

  SENNIT_DEVICE void store(const DecodeStates& states, const Place& to, const Runs& state) const {
    const int dtype = Form::state_dtype(states);
#pragma unroll
    for (int run = 0; run < 8; ++run) {
      if constexpr (Form::kVectors) {
        if (inside(run)) store_run(states.data, to.index(run), dtype, state[run]);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (inside(run, i)) store_float(states.data, to.index(run, i), dtype, state[run][i]);
        }
      }
    }
  }

  SENNIT_DEVICE void store_last(const Runs& state) const {
    if (p.final_state.data) store(p.final_state, place(p.final_state, entry), state);
  }

  // Fetches into a fresh set, so that what a thread does not have is 0.
  SENNIT_DEVICE Fetched fetch(int token) const {
    Fetched raw;
    const int key = threadIdx.x, value = threadIdx.x % kDecodeValues;
    if (has_key(key)) {
      raw.g.fetch(in.g.data, row_index<Index>(in.g, batch, token, head) + (p.scalar_gate ? 0 : key), in.g.dtype);
      raw.q.fetch(in.q.data, row_index<Index>(in.q, batch, token, key_head) + key, Form::dtype(in));
      raw.k.fetch(in.k.data, row_index<Index>(in.k, batch, token, key_head) + key, Form::dtype(in));
    }
    if (has_value(value)) {
      raw.v.fetch(in.v.data, row_index<Index>(in.v, batch, token, head) + first_value + value, Form::dtype(in));
    }
    raw.beta.fetch(in.beta.data, row_index<Index>(in.beta, batch, token, head), in.beta.dtype);
    return raw;
  }

  SENNIT_DEVICE Factors stage(Token<Width>& token, const Fetched& raw, float bias, float rate) const {
    const unsigned key = threadIdx.x;
    const float q = raw.q.value(Form::dtype(in)), k = raw.k.value(Form::dtype(in));
    float products[4] = {sum_lanes<1, 32>(q * q), sum_lanes<1, 32>(k * k), sum_lanes<1, 32>(q * k)};
    const float b = activate_beta(raw.beta.value(in.beta.dtype), in.beta_ceiling).value;
    Gate gate[1];
    activate_gates<1>(gate, in, {raw.g.value(in.g.dtype)}, {bias}, rate);
    token.q[key] = q;
    token.k[key] = k;
    token.decay[key] = fast_exp(gate[0].log_decay);
    if (key < kDecodeValues) token.v[key] = raw.v.value(Form::dtype(in));
    if (key % 32 == 0) write_floats(token.products[key / 32], products);
    sync_block();

    read_floats(products, token.products[0]);
#pragma unroll
    for (int warp = 1; warp < Width / 32; ++warp) {
      float share[4];
      read_floats(share, token.products[warp]);
#pragma unroll
      for (int i = 0; i < 3; ++i) products[i] += share[i];
    }
    return {in.normalize ? in.scale * inverse_norm(products[0]) : in.scale,
            in.normalize ? inverse_norm(products[1]) : 1.0f, b, products[2]};
  }

  SENNIT_DEVICE void write_output(int token, int value, float o) const {
    if (value < 0 || !has_value(value)) return;
    const Index pair = static_cast<Index>(batch * tokens() + token) * in.value_heads + head;
    store_float(p.o, pair * Form::size(in.value_size) + first_value + value, Form::dtype(in), o);
  }

  SENNIT_DEVICE void fill_outputs(int from, int to, float o) const {
#pragma unroll 1
    for (int token = from + threadIdx.x / 32; token < to; token += Width / 32) write_output(token, threadIdx.x % 32, o);
  }

  // An absent array reads q instead and gives 0, because a branch here would make later loads wait for this one.
  SENNIT_DEVICE Scalar fetch_optional(const DenseArray& array, Index index) const {
    Scalar raw;
    raw.fetch(array.data ? array.data : in.q.data, array.data ? index : 0, array.dtype);
    return raw;
  }

  SENNIT_DEVICE void pass_state() const {
    Runs state = {};
    if (p.initial_state.data) load(state);
#pragma unroll
    for (int i = 0; i < 32; ++i) state[i / 4][i % 4] = valid_offsets ? state[i / 4][i % 4] : kNaN;
    store_last(state);
  }

  // For a sequence with at least one token. `after` gets each token's number in the sequence.
  template <class After>
  SENNIT_DEVICE void advance(Runs& state, const After& after) const {
    Fetched raw = fetch(start);
    const int key = has_key(threadIdx.x) ? threadIdx.x : 0;
    const Scalar a_log = fetch_optional(in.a_log, head);
    const Scalar dt_bias = fetch_optional(in.dt_bias, p.scalar_gate ? head : head * Form::size(in.key_size) + key);
    if (Form::kTuned || p.initial_state.data) load(state);
    const float bias = in.dt_bias.data ? dt_bias.value(in.dt_bias.dtype) : 0.0f;
    const float rate = fast_exp(in.a_log.data ? a_log.value(in.a_log.dtype) : 0.0f);

#pragma unroll 1
    for (int t = start; t < end; ++t) {
      // Two tokens take turns, so that a fast warp does not overwrite what a slow one is reading.
      Token<Width>& token = shared_memory<Token<Width>[2]>()[t & 1];
      const Factors factors = stage(token, raw, bias, rate);
      if (t + 1 < end) raw = fetch(t + 1);
      const Output output = Layout::advance(state, token, factors);
      write_output(t, output.value, output.o);
      after(t - start);
    }
  }

  SENNIT_DEVICE void scan() const {
    Runs state = {};
    advance(state, [](int) {});
    store_last(state);
  }

  // A single token whose slot passes at a glance has a scan of its own, as jumps over the checks' code cost it time.
  // The vote hides from the compiler that the two ways exclude each other, so that this one's code lies first.
  SENNIT_DEVICE void run() {
    if constexpr (Form::kOneToken) {
      if (p.slots.data) entry = slot_at_a_glance(p.slots, in.sequences, sequence, p.slot_count);
      const bool plain = !p.slots.data || (entry >= 0 && entry != p.null_slot);
      if (plain) scan();
      if (ballot(plain)) return;
    }
    check();
    const bool has_new_state = p.final_state.data != p.initial_state.data;
    if (__builtin_expect(!valid_offsets, false)) {
      if (sequence == 0) fill_outputs(0, in.tokens, kNaN);
      if (has_new_state) pass_state();
      return;
    }
    if (__builtin_expect(entry >= 0 && start < end, true)) {
      scan();
    } else if (entry < 0) {
      fill_outputs(start, end, result_without(entry));
    } else if (has_new_state) {
      pass_state();
    }
    if (packed() && sequence == in.sequences - 1) fill_outputs(end, in.tokens, 0.0f);
  }
};

}  // namespace sennit::delta_rule::decode
