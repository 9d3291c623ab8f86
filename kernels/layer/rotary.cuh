// Norms each head of q and k, if it has a weight, and rotates its first R channels. Channel a < R / 2 pairs with
// b = a + R / 2. With the names of team.cuh, and n = u r w:
//   out_a = n_a cos_a - n_b sin_a      out_b = n_b cos_b + n_a sin_b      g = the transposed turn of dout
// The grid's y picks q or k, and a team walks its heads. A thread owns both channels of its pairs, so the rotation
// needs no exchange, and a gradient may take the place of its input.
#pragma once

#include "layer/team.cuh"

namespace sennit::layer {

struct Turn {
  float cos_a, cos_b, sin_a, sin_b;

  template <bool Transposed>
  SENNIT_DEVICE void apply(float& a, float& b) const {
    const float to_a = Transposed ? b * sin_b : -b * sin_a, to_b = Transposed ? -a * sin_a : a * sin_b;
    a = fmaf(a, cos_a, to_a);
    b = fmaf(b, cos_b, to_b);
  }
};

// One head of one token, from its number among all.
template <class Index>
struct Head {
  Stack token;
  Index head;

  SENNIT_DEVICE Head(Index number, Index heads, Index tokens)
      : token{static_cast<int64_t>(number / heads / tokens), static_cast<int64_t>(number / heads % tokens)},
        head(number % heads) {}

  SENNIT_DEVICE int64_t start(const HeadRows& of) const { return token.start(of.tokens) + head * of.head_stride; }

  SENNIT_DEVICE float read(const HeadRows& of, int channel) const {
    return load_float(of.tokens.data, start(of) + channel * of.tokens.channel_stride, of.tokens.dtype);
  }
  SENNIT_DEVICE void write(const HeadRows& of, int channel, float value) const {
    if (of.tokens.data)
      store_float(of.tokens.data, start(of) + channel * of.tokens.channel_stride, of.tokens.dtype, value);
  }
};

// For bf16 and fp16, where 16 divides R. The first lanes of a team rotate, and the others share the rest of the head.
template <int Dtype, bool Backward>
SENNIT_DEVICE void rotary_pieces(const RopeParams& p) {
  using Io = Pieces<Dtype>;
  constexpr int N = kPieceChannels, kTensors = Backward ? 2 : 1, kDepth = kRopeRingSlots / kTensors;
  const RopeSide& side = p.sides[blockIdx.y];
  const Walk& walk = side.walk;
  const bool has_norm = side.weight.data;
  Team team(walk);
  const bool rotates = team.lane * N < p.half;
  const int first = team.lane * N + (rotates ? 0 : p.half), apart = rotates ? p.half : walk.team * N - p.half;
  const auto channel = [&](int piece) { return first + piece * apart; };
  const auto head = [&](int64_t row) { return Head<uint32_t>(row, side.heads, p.tokens); };
  const auto request = [&](int stage, int64_t row) {
    const auto at = head(row);
#pragma unroll
    for (int j = 0; j < kTeamPieces; ++j) {
      const bool present = row < team.rows && channel(j) < team.end;
      const int slot = stage * kTensors;
      Io::request(Team::slot(slot, j), side.x.tokens, at.start(side.x) + channel(j),
                  present && (has_norm || !Backward));
      if (Backward) Io::request(Team::slot(slot + 1, j), side.out.tokens, at.start(side.out) + channel(j), present);
    }
    Io::commit();
  };

#pragma unroll 1
  for (int stage = 0; stage < kDepth - 1; ++stage) request(stage, team.walker + stage * walk.walkers);
  Owned w, dw = {};
#pragma unroll
  for (int j = 0; j < kTeamPieces; ++j) load_scale(w[j], side.weight, channel(j), team.end, p.zero_centered);

  int stage = 0;
#pragma unroll 1
  for (int64_t base = 0; base < walk.rows; base += walk.walkers, stage = stage + 1 < kDepth ? stage + 1 : 0) {
    const int64_t row = base + team.walker;
    const bool present = row < team.rows;
    const auto at = head(row);
    Run<N> cosines[kTeamPieces], sines[kTeamPieces];
#pragma unroll
    for (int j = 0; j < kTeamPieces; ++j) {
      if (!present || !rotates) continue;
      cosines[j].fetch(p.cos.data, at.token.start(p.cos) + channel(j), p.cos.dtype);
      sines[j].fetch(p.sin.data, at.token.start(p.sin) + channel(j), p.sin.dtype);
    }
    // After the angles, which would otherwise queue behind these copies.
    request(stage > 0 ? stage - 1 : kDepth - 1, row + (kDepth - 1) * walk.walkers);
    const auto turn = [&](Owned& x) {
      if (!rotates) return;
      Owned cos, sin;
#pragma unroll
      for (int j = 0; j < kTeamPieces; ++j)
        cosines[j].unpack(cos[j], p.cos.dtype), sines[j].unpack(sin[j], p.sin.dtype);
#pragma unroll
      for (int i = 0; i < N; ++i) Turn{cos[0][i], cos[1][i], sin[0][i], sin[1][i]}.apply<Backward>(x[0][i], x[1][i]);
    };
    const auto take = [&](Owned& x, int tensor) {
#pragma unroll
      for (int j = 0; j < kTeamPieces; ++j) Run<N>{*Team::slot(stage * kTensors + tensor, j)}.unpack(x[j], Dtype);
    };

    Io::template wait<kDepth - 1>();
    Owned u, g = {};
    if (Backward) take(g, 1), turn(g);
    take(u, 0);
    if (has_norm) {
      Sums sums = {};
#pragma unroll
      for (int c = 0; c < kTeamPieces * N; ++c) sums.add(u[c / N][c % N], w[c / N][c % N], g[c / N][c % N]);
      Scales scales = team.scales<Backward>(sums);
      if (!present) scales = {};
#pragma unroll
      for (int c = 0; c < kTeamPieces * N; ++c) {
        const int j = c / N, i = c % N;
        const float normal = u[j][i] * scales.r;
        dw[j][i] = fmaf(g[j][i], normal, dw[j][i]);
        g[j][i] = scales.du(u[j][i], w[j][i], g[j][i]);
        u[j][i] = normal * w[j][i];
      }
    }
    if (!Backward) turn(u);
    const HeadRows& result = Backward ? side.dx : side.out;
#pragma unroll
    for (int j = 0; j < kTeamPieces; ++j) {
      if (!present || channel(j) >= team.end || !result.tokens.data) continue;
      Io::store(result.tokens, at.start(result) + channel(j), Backward ? g[j] : u[j]);
    }
  }
  Io::template wait<0>();
  if (Backward) team.leave_part(side.parts, dw, channel);
}

// For any dtypes, strides and sizes. A thread takes a pair or one channel that does not rotate. Each head is read
// twice, and the partial sums grow in memory.
template <bool Backward>
SENNIT_DEVICE void rotary_singles(const RopeParams& p) {
  const RopeSide& side = p.sides[blockIdx.y];
  const Walk& walk = side.walk;
  const bool has_norm = side.weight.data;
  Team team(walk);
  float* parts = side.parts && team.walker < walk.walkers ? side.parts + int64_t{team.walker} * team.end : nullptr;
  // Calls `visit(a, b)`, where b is a unless it rotates.
  const auto each_unit = [&](auto visit) {
#pragma unroll 1
    for (int unit = team.lane; unit < team.end - p.half; unit += walk.team) {
      visit(unit < p.half ? unit : unit + p.half, unit + p.half);
    }
  };
  if (parts) each_unit([&](int a, int b) { parts[a] = parts[b] = 0.0f; });

  for (int64_t base = 0; base < walk.rows; base += walk.walkers) {
    const bool present = base + team.walker < team.rows;
    const Head<int64_t> at(base + team.walker, side.heads, p.tokens);
    const auto turn = [&](int a, int b, float& x_a, float& x_b) {
      if (a == b) return;
      const Stack& token = at.token;
      Turn{token.read(p.cos, a), token.read(p.cos, b), token.read(p.sin, a), token.read(p.sin, b)}.apply<Backward>(x_a,
                                                                                                                   x_b);
    };
    const auto incoming = [&](int a, int b, float& g_a, float& g_b) {
      g_a = Backward ? at.read(side.out, a) : 0.0f, g_b = Backward ? at.read(side.out, b) : 0.0f;
      if (Backward) turn(a, b, g_a, g_b);
    };
    const auto scale = [&](int c) { return at.token.read(side.weight, c) + (p.zero_centered ? 1.0f : 0.0f); };
    Scales scales = {};
    if (has_norm) {
      Sums sums = {};
      if (present)
        each_unit([&](int a, int b) {
          float g_a, g_b;
          incoming(a, b, g_a, g_b);
          sums.add(at.read(side.x, a), scale(a), g_a);
          if (a != b) sums.add(at.read(side.x, b), scale(b), g_b);
        });
      scales = team.scales<Backward>(sums);
    }
    if (!present) continue;
    // From g in the backward, the result for one channel before any rotation.
    const auto finish = [&](int c, float g) {
      if (!has_norm) return Backward ? g : at.read(side.x, c);
      const float u = at.read(side.x, c), normal = u * scales.r;
      if (parts) parts[c] = fmaf(g, normal, parts[c]);
      return Backward ? scales.du(u, scale(c), g) : normal * scale(c);
    };
    each_unit([&](int a, int b) {
      float x_a, x_b;
      incoming(a, b, x_a, x_b);
      x_a = finish(a, x_a);
      if (a != b) x_b = finish(b, x_b);
      if (!Backward) turn(a, b, x_a, x_b);
      at.write(Backward ? side.dx : side.out, a, x_a);
      if (a != b) at.write(Backward ? side.dx : side.out, b, x_b);
    });
  }
}

}  // namespace sennit::layer
