// The RMS norm and its backward, with the names of team.cuh. The gate is the inner or the outer factor, and the other
// is 1:
//   u = x inner      out = (u r w + b) outer      g = dout outer
// The backward finds r again in the same exchange as its own mean, and needs no tape. A thread reads all of its
// channels of a row before it writes any, so a gradient may take the place of an input.
#pragma once

#include "layer/team.cuh"
#include "tiles/activations.cuh"

namespace sennit::layer {

// Where a kernel knows the gate to be. One that does not know also serves a norm without a gate.
enum class Gate { kInner, kOuter, kAny };

// One channel of one row.
template <Gate Place = Gate::kAny>
struct Gated {
  float x, slope, inner, outer, u;

  static SENNIT_DEVICE bool is_inner(const NormParams& p) {
    return Place == Gate::kAny ? p.gate_first : Place == Gate::kInner;
  }

  SENNIT_DEVICE Gated() {}
  SENNIT_DEVICE Gated(const NormParams& p, float input, float z) : x(input) {
    const Activation gate = sigmoid_or_silu(z, p.sigmoid);
    slope = gate.slope;
    const bool has_gate = Place != Gate::kAny || p.z.data;
    inner = has_gate && is_inner(p) ? gate.value : 1.0f;
    outer = has_gate && !is_inner(p) ? gate.value : 1.0f;
    u = x * inner;
  }

  SENNIT_DEVICE void add_to(Sums& sums, float w, float dout) const { sums.add(u, w, dout * outer); }
  SENNIT_DEVICE float out(float r, float w, float b) const { return fmaf(u * r, w, b) * outer; }

  SENNIT_DEVICE void differentiate(const NormParams& p, Scales scales, float w, float b, float dout, float& dx,
                                   float& dz, float& dw, float& db) const {
    const float g = dout * outer, normal = u * scales.r, du = scales.du(u, w, g);
    dw = fmaf(g, normal, dw);
    db += g;
    dx = du * inner;
    dz = (is_inner(p) ? du * x : dout * fmaf(normal, w, b)) * slope;
  }
};

// For bf16 and fp16: a thread's two pieces of a row wait in its ring. The backward reads them twice, because registers
// are scarcer than instructions.
template <int Dtype, bool Backward, bool Bias = true, Gate Place = Gate::kAny>
SENNIT_DEVICE void norm_pieces(const NormParams& p) {
  using Io = Pieces<Dtype>;
  using Gated = layer::Gated<Place>;
  constexpr int N = kPieceChannels, kTensors = Backward ? 3 : 2, kDepth = kNormRingSlots / kTensors;
  const Walk& walk = p.walk;
  Team team(walk);
  const auto slot = [&](int stage, int tensor, int piece) { return Team::slot(stage * kTensors + tensor, piece); };
  const auto request = [&](int stage, int64_t row) {
    const Stack at = Stack::narrow(row, p.inner);
#pragma unroll
    for (int j = 0; j < kTeamPieces; ++j) {
      const int channel = team.channel(j);
      const bool present = row < team.rows && channel < team.end;
      Io::request(slot(stage, 0, j), p.x, at.start(p.x) + channel, present);
      Io::request(slot(stage, 1, j), p.z, at.start(p.z) + channel, present && p.z.data);
      if (Backward) Io::request(slot(stage, 2, j), p.out, at.start(p.out) + channel, present);
    }
    Io::commit();
  };
  const auto take = [&](int stage, int piece, Gated(&gated)[N], float (&dout)[N]) {
    float x[N], z[N];
    Run<N>{*slot(stage, 0, piece)}.unpack(x, Dtype);
    Run<N>{*slot(stage, 1, piece)}.unpack(z, Dtype);
    if (Backward) Run<N>{*slot(stage, 2, piece)}.unpack(dout, Dtype);
#pragma unroll
    for (int i = 0; i < N; ++i) gated[i] = Gated(p, x[i], z[i]);
  };

#pragma unroll
  for (int stage = 0; stage < kDepth - 1; ++stage) request(stage, team.walker + stage * walk.walkers);
  Owned w, b = {}, dw = {}, db = {};
#pragma unroll
  for (int j = 0; j < kTeamPieces; ++j) {
    load_scale(w[j], p.weight, team.channel(j), team.end, p.zero_centered);
    if (Bias) load_weights(b[j], p.bias, 0, team.channel(j), 1, team.end);
  }

  int stage = 0;
#pragma unroll 1
  for (int64_t base = 0; base < walk.rows; base += walk.walkers, stage = stage + 1 < kDepth ? stage + 1 : 0) {
    const int64_t row = base + team.walker;
    request(stage > 0 ? stage - 1 : kDepth - 1, row + (kDepth - 1) * walk.walkers);
    Io::template wait<kDepth - 1>();
    Gated gated[kTeamPieces][N];
    float dout[N] = {};
    Sums sums = {};
#pragma unroll
    for (int j = 0; j < kTeamPieces; ++j) {
      take(stage, j, gated[j], dout);
#pragma unroll
      for (int i = 0; i < N; ++i) gated[j][i].add_to(sums, w[j][i], dout[i]);
    }
    const Scales scales = team.scales<Backward, Backward>(sums);
    const Stack at = Stack::narrow(row, p.inner);
#pragma unroll
    for (int j = 0; j < kTeamPieces; ++j) {
      if (row >= team.rows || team.channel(j) >= team.end) continue;
      const auto write = [&](const ChannelRows& of, const float (&values)[N]) {
        if (of.data) Io::store(of, at.start(of) + team.channel(j), values);
      };
      float first[N], second[N];
      if (Backward) {
        take(afresh(stage), j, gated[j], dout);
#pragma unroll
        for (int i = 0; i < N; ++i) {
          gated[j][i].differentiate(p, scales, w[j][i], b[j][i], dout[i], first[i], second[i], dw[j][i], db[j][i]);
        }
        write(p.dx, first);
        write(p.dz, second);
      }
      // Last, so that its branch does not part the gate's exponentials from the arithmetic that hides them.
      if (!Backward || p.again.data) {
#pragma unroll
        for (int i = 0; i < N; ++i) first[i] = gated[j][i].out(scales.r, w[j][i], b[j][i]);
        write(Backward ? p.again : p.out, first);
      }
    }
  }
  Io::template wait<0>();
  if (Backward && !Bias && p.by_blocks) return team.leave_part(p.parts[0], dw, [&](int j) { return team.channel(j); });
#pragma unroll
  for (int j = 0; j < kTeamPieces; ++j) {
    if (!Backward || team.walker >= walk.walkers || team.channel(j) >= team.end) continue;
    const int64_t place = int64_t{team.walker} * walk.groups * walk.group_size + team.channel(j);
    if (p.parts[0]) write_floats(p.parts[0] + place, dw[j]);
    if (Bias && p.parts[1]) write_floats(p.parts[1] + place, db[j]);
  }
}

// A thread's next channels of a row, `step` apart, with zeros from `end` on. The dtype is tested once, so that the
// loads do not wait for each other.
template <int N>
SENNIT_DEVICE void read_singles(float (&x)[N], const ChannelRows& of, Stack at, int first, int step, int end) {
  const auto load_as = [&](int dtype) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int c = first + i * step;
      x[i] = of.data && c < end ? load_float(of.data, Singles::index(of, at.batch, at.row, c), dtype) : 0.0f;
    }
  };
  of.dtype == kBFloat16 ? load_as(kBFloat16) : of.dtype == kFloat32 ? load_as(kFloat32) : load_as(of.dtype);
}

// For any dtypes, strides and group size, and also with the sums of norm_stream.cuh. Each row is read twice, and the
// partial sums grow in memory.
template <bool Backward>
SENNIT_DEVICE void norm_singles(const NormParams& p) {
  constexpr int N = Backward ? 1 : 4;  // More would spill.
  const Walk& walk = p.walk;
  Team team(walk);
  for (int64_t base = 0; base < walk.rows; base += walk.walkers) {
    const int64_t row = base + team.walker;
    const int end = row < team.rows ? team.end : 0;
    const Stack at = Stack::wide(row, p.inner);
    Gated<> gated[N];
    float w[N], dout[N] = {};
    const auto take = [&](int first) {
      float x[N], z[N], residual[N];
      read_singles(x, p.x, at, first, walk.team, end);
      read_singles(z, p.z, at, first, walk.team, end);
      read_singles(residual, p.residual, at, first, walk.team, end);
      read_singles(w, p.weight, at, first, walk.team, end);
      if (Backward) read_singles(dout, p.out, at, first, walk.team, end);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        gated[i] = Gated<>(p, p.residual.data ? rounded(x[i] + residual[i], p.sum_dtype) : x[i], z[i]);
        w[i] += p.zero_centered ? 1.0f : -0.0f;
      }
    };
    const int start = team.first + team.lane;
    Sums sums = {};
#pragma unroll 1
    for (int first = start; first < end; first += N * walk.team) {
      take(first);
#pragma unroll
      for (int i = 0; i < N; ++i) gated[i].add_to(sums, w[i], dout[i]);
    }
    const Scales scales = team.scales<Backward>(sums);
#pragma unroll 1
    for (int first = start; first < end; first += N * walk.team) {
      if (start + N * walk.team < end) take(first);  // Else it still holds them.
      float b[N], d_sum[N], shares[2][N] = {};
      const int64_t place = int64_t{team.walker} * walk.groups * walk.group_size + first;
      read_singles(b, p.bias, at, first, walk.team, end);
      if (Backward) read_singles(d_sum, p.sum, at, first, walk.team, end);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const bool adds = Backward && base > 0 && first + i * walk.team < end;
#pragma unroll
        for (int j = 0; j < 2; ++j) shares[j][i] = adds && p.parts[j] ? p.parts[j][place + i * walk.team] : 0.0f;
      }
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const int c = first + i * walk.team;
        if (c >= end) break;
        const float out = gated[i].out(scales.r, w[i], b[i]);
        if (!Backward) {
          at.write(p.out, c, out);
          at.write(p.sum, c, gated[i].x);
          continue;
        }
        float dx, dz;
        gated[i].differentiate(p, scales, w[i], b[i], dout[i], dx, dz, shares[0][i], shares[1][i]);
        if (p.sum.data) dx += d_sum[i];
        at.write(p.dx, c, dx);
        at.write(p.dresidual, c, dx);
        at.write(p.dz, c, dz);
        at.write(p.again, c, out);
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          if (p.parts[j]) p.parts[j][place + i * walk.team] = shares[j][i];
        }
      }
    }
  }
}

}  // namespace sennit::layer
