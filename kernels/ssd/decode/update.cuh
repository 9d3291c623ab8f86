// Advances the states of a batch token by token, in place:
//   h <- exp(d A) h + d x B^T      y = (h C + D x) silu(z)
// Rows of h need no others, so a head (y) of a batch row (z) is spread over blocks (x). A team of 4 to 32 lanes,
// as many as N needs, shares a row of h.
//
// A small batch waits for latency and a large one for the state's bytes. Both want the same: a thread issues every
// load before it waits for any. There is no shared memory, and only the check of a slot has a barrier. At a small batch
// the time is that of one warp's instructions, most of which would be dtypes and 64-bit addresses, so the host works
// those out for Mamba-2.
//
// A `Way` says which tokens a block has, which slot it starts from, and where the state after each token goes.
#pragma once

#include "slots/null.cuh"
#include "ssd/decode/params.cuh"
#include "ssd/step.cuh"

namespace sennit::ssd::decode {

// The head of a block, and a thread's place in its team.
struct Place {
  const UpdateBatch& batch;
  const uint32_t head, group, lanes, lane, team;

  SENNIT_DEVICE explicit Place(const UpdateBatch& of)
      : batch(of),
        head(blockIdx.y),
        group(uint64_t{blockIdx.y} * of.group_reciprocal >> 31),
        lanes(1u << of.lane_bits),
        lane(threadIdx.x & (lanes - 1)),
        team((blockIdx.x * kUpdateThreads + threadIdx.x) >> of.lane_bits) {}

  SENNIT_DEVICE float step(float v) const { return activate_step(v, batch.rule).value; }

  // The sum over the team's lanes whose numbers differ from this one's only from bit `first` on.
  SENNIT_DEVICE float sum_team(float x, int first) const {
#pragma unroll
    for (int bit = first; bit < 32; bit *= 2) {
      const float other = shuffle_xor(x, bit);
      x += bit < lanes ? other : 0.0f;
    }
    return x;
  }

  SENNIT_DEVICE void write_output(int64_t slot, uint32_t row, uint32_t channel, int dtype, float y, float z) const {
    if (batch.gated) y *= silu(z).value;
    store_float(batch.out, (uint64_t{row} * gridDim.y + head) * batch.head_size + channel, dtype,
                slot < 0 ? result_without(slot) : y);
  }
};

SENNIT_DEVICE uint32_t offset_of(const NearTensor& tensor, uint32_t i, uint32_t j, uint32_t k) {
  return i * tensor.strides[0] + j * tensor.strides[1] + k * tensor.strides[2];
}

// An element in flight.
struct Near {
  uint32_t top, bottom;

  SENNIT_DEVICE void fetch(const NearTensor& tensor, uint32_t i, uint32_t j, uint32_t k) {
    const uint8_t* element = tensor.data + offset_of(tensor, i, j, k);
    top = *reinterpret_cast<const uint16_t*>(element + tensor.top);
    bottom = *reinterpret_cast<const uint16_t*>(element);
  }
  SENNIT_DEVICE float value(const NearTensor& tensor) const {
    const float half = low_fp16(top), other = bits_float(permute_bytes(top, bottom, tensor.selector));
    return tensor.fp16 ? half : other;
  }
};

constexpr int kRuns = kUpdateColumns / 4;

// What a thread reads of one token.
struct Token {
  Run<4> b[kRuns], c[kRuns];
  Near dt, x, z;
  int64_t target;
};

// Mamba-2's form: A is constant along N, P is a multiple of 4, B and C have x's dtype, and they and the rows of h move
// in runs of 4. A team takes four rows of h, and each lane two runs of each. Lanes 0 to 3 of a team work out one row's
// scalars each, and pass them on.
template <bool WideState, class Way>
SENNIT_DEVICE void update_runs(const UpdateParams& p, const Way& way, int state_dtype, int dtype) {
  using Stored = Vector<uint32_t, WideState ? 4 : 2>;
  if (way.is_idle()) return;
  const Place at(p.batch);
  const uint32_t lane = at.lane, first = min(at.team * kUpdateRows, p.batch.head_size - kUpdateRows);
  const uint32_t channel = first + lane % kUpdateRows;
  const bool has_rows = at.team * kUpdateRows < p.batch.head_size;
  uint32_t columns[kRuns];
#pragma unroll
  for (int run = 0; run < kRuns; ++run) columns[run] = min(4 * (run * at.lanes + lane), p.batch.state_size - 4);

  const bool padding = way.source < 0;
  const auto state_in = [&](int64_t slot) {
    return static_cast<Stored*>(p.batch.state) + slot * (static_cast<uint64_t>(p.batch.slot_stride) / 4);
  };
  const uint32_t corner = at.head * p.head_runs + first * p.row_runs;
  const auto index = [&](int i, int run) { return corner + i * p.row_runs + columns[run] / 4; };
  const auto inside = [&](int run) { return has_rows && !padding && 4 * (run * at.lanes + lane) == columns[run]; };
  Stored stored[kRuns][kUpdateRows] = {};
#pragma unroll
  for (int i = 0; i < kUpdateRows; ++i) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (inside(run)) stored[run][i] = state_in(way.source)[index(i, run)];
    }
  }

  const auto fetch = [&](uint32_t row) {
    Token token;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      token.b[run].fetch(p.b.data + offset_of(p.b, row, at.group, 0), columns[run], dtype);
      token.c[run].fetch(p.c.data + offset_of(p.c, row, at.group, 0), columns[run], dtype);
    }
    sync_warp();  // or the compiler loads the scalars first, and waits for them before it asks for the state
    token.dt.fetch(p.dt, row, at.head, channel);
    token.x.fetch(p.x, row, at.head, channel);
    token.z.fetch(p.z, row, at.head, channel);
    token.target = way.target(row);
    return token;
  };
  Token next = fetch(way.start);
  Near dt_bias, a, d;
  dt_bias.fetch(p.dt_bias, 0, at.head, channel);
  a.fetch(p.a, 0, at.head, channel);
  d.fetch(p.d, 0, at.head, channel);

  // A single token widens each run only when it gets to it, which takes fewer registers.
  float state[kRuns][kUpdateRows][4];
  const auto widen = [&](int run, int i) {
    const uint32_t* words = stored[run][i].at;
    Run<4>{{words[0], words[1]}, {words[WideState * 2], words[WideState * 3]}}.unpack(state[run][i], state_dtype);
  };
  const auto advance = [&](uint32_t row, const Token& token) {
    const float x = token.x.value(p.x), step = at.step(token.dt.value(p.dt) + dt_bias.value(p.dt_bias));
    const float own_decay = fast_exp(step * a.value(p.a)), own_input = step * x;
    float decays[kUpdateRows], inputs[kUpdateRows], reads[kUpdateRows] = {};
#pragma unroll
    for (int i = 0; i < kUpdateRows; ++i) {
      const int source = threadIdx.x % 32 - lane + i;
      decays[i] = shuffle(own_decay, source);
      inputs[i] = shuffle(own_input, source);
    }
    Stored* target = state_in(token.target);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (!inside(run)) continue;
      float b[4], c[4];
      token.b[run].unpack(b, dtype);
      token.c[run].unpack(c, dtype);
#pragma unroll
      for (int i = 0; i < kUpdateRows; ++i) {
        if (Way::kOneToken) widen(run, i);
        float (&h)[4] = state[run][i];
#pragma unroll
        for (int j = 0; j < 4; ++j) h[j] = fmaf(decays[i], h[j], inputs[i] * b[j]);
        if (Way::kOneToken || token.target >= 0) store_run(target + index(i, run), 0, state_dtype, h);
        reads[i] += dot(h, c);
      }
    }

    // Each exchange halves the rows that a lane still sums, until it has only its own.
    const bool odd = lane & 1, far = lane & 2;
    const float near_sum = (odd ? reads[1] : reads[0]) + shuffle_xor(odd ? reads[0] : reads[1], 1);
    const float far_sum = (odd ? reads[3] : reads[2]) + shuffle_xor(odd ? reads[2] : reads[3], 1);
    const float sum = (far ? far_sum : near_sum) + shuffle_xor(far ? near_sum : far_sum, 2);
    const float y = fmaf(d.value(p.d), x, at.sum_team(sum, kUpdateRows));
    if (has_rows && lane < kUpdateRows) at.write_output(way.source, row, channel, dtype, y, token.z.value(p.z));
  };
  if constexpr (Way::kOneToken) {
    advance(way.start, next);
  } else {
#pragma unroll
    for (int i = 0; i < kRuns * kUpdateRows; ++i) widen(i % kRuns, i / kRuns);
#pragma unroll 1
    for (uint32_t row = way.start; row < way.end; ++row) {
      const Token token = next;
      if (row + 1 < way.end) next = fetch(row + 1);
      advance(row, token);
    }
  }
}

SENNIT_DEVICE float load(const StridedTensor& tensor, int64_t i, int64_t j, int64_t k) {
  const int64_t index = i * tensor.strides[0] + j * tensor.strides[1] + k * tensor.strides[2];
  return tensor.data ? load_float(tensor.data, index, tensor.dtype) : 0.0f;
}

// Any strides and dtypes, and an A for each element as in Mamba-1. A team takes one row of h.
template <class Way>
SENNIT_DEVICE void update_elements(const GeneralUpdateParams& p, const Way& way) {
  if (way.is_idle()) return;
  const Place at(p.batch);
  const uint32_t channel = at.team;
  const bool has_row = channel < p.batch.head_size;
  const int64_t within = at.head * p.state_strides[0] + channel * p.state_strides[1];
  float carried[Way::kOneToken ? 1 : kUpdateColumns];
#pragma unroll 1
  for (uint32_t row = way.start; row < way.end; ++row) {
    float x = 0.0f, read = 0.0f;
    if (has_row && way.source >= 0) {
      x = load(p.x, row, at.head, channel);
      const float step = at.step(load(p.dt, row, at.head, channel) + load(p.dt_bias, 0, at.head, channel));
      const int64_t target = way.target(row);
#pragma unroll 1
      for (uint32_t n = at.lane; n < p.batch.state_size; n += at.lanes) {
        const int64_t index = within + n * p.state_strides[2];
        const float decay = fast_exp(step * load(p.a, at.head, channel, n));
        const float input = step * x * load(p.b, row, at.group, n);
        float& h = carried[Way::kOneToken ? 0 : n >> p.batch.lane_bits];
        if (row == way.start)
          h = load_float(p.batch.state, way.source * p.batch.slot_stride + index, p.batch.state_dtype);
        h = fmaf(decay, h, input);
        if (target >= 0) store_float(p.batch.state, target * p.batch.slot_stride + index, p.batch.state_dtype, h);
        read = fmaf(h, load(p.c, row, at.group, n), read);
      }
    }
    read = at.sum_team(read, 1);
    if (!has_row || at.lane != 0) continue;
    const float y = fmaf(load(p.d, 0, at.head, channel), x, read);
    at.write_output(way.source, row, channel, p.batch.dtype, y, load(p.z, row, at.head, channel));
  }
}

SENNIT_DEVICE int narrow(int dtype) { return dtype == kFloat16 ? kFloat16 : kBFloat16; }
SENNIT_DEVICE int at_most_fp32(int dtype) { return dtype == kFloat32 ? kFloat32 : narrow(dtype); }

}  // namespace sennit::ssd::decode
