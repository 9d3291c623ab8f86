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

constexpr int kAnyAngles = -1;  // in place of their dtype

// For bf16 and fp16, where 16 divides R. The first lanes of a team rotate, and the others share the rest of the head.
template <int Angles>
struct RopeTeam : Team {
  const RopeParams& rope;
  const bool rotates = lane * kPieceChannels < rope.half;
  Run<kPieceChannels> cosines[kTeamPieces], sines[kTeamPieces];

  SENNIT_DEVICE explicit RopeTeam(const RopeParams& params) : Team(params.sides[blockIdx.y].walk, true), rope(params) {}

  static SENNIT_DEVICE int dtype_of(const ChannelRows& angles) { return Angles == kAnyAngles ? angles.dtype : Angles; }

  SENNIT_DEVICE int channel(int piece) const {
    const int start = lane * kPieceChannels + (rotates ? 0 : rope.half);
    return start + piece * (rotates ? rope.half : p.team * kPieceChannels - rope.half);
  }

  SENNIT_DEVICE void fetch_angles(Stack token, bool present) {
#pragma unroll
    for (int j = 0; j < kTeamPieces; ++j) {
      cosines[j] = sines[j] = {};
      if (!present || !rotates) continue;
      cosines[j].fetch(rope.cos.data, token.start(rope.cos) + channel(j), dtype_of(rope.cos));
      sines[j].fetch(rope.sin.data, token.start(rope.sin) + channel(j), dtype_of(rope.sin));
    }
  }

  template <bool Transposed>
  SENNIT_DEVICE void rotate(Owned& x) const {
    if (!rotates) return;
    Owned cos, sin;
#pragma unroll
    for (int j = 0; j < kTeamPieces; ++j) {
      cosines[j].unpack(cos[j], dtype_of(rope.cos)), sines[j].unpack(sin[j], dtype_of(rope.sin));
    }
#pragma unroll
    for (int i = 0; i < kPieceChannels; ++i) {
      Turn{cos[0][i], cos[1][i], sin[0][i], sin[1][i]}.apply<Transposed>(x[0][i], x[1][i]);
    }
  }
};

// The forward, or transposed the backward without norms. A team takes one run of a token's heads, which share their
// angles and go straight into registers.
template <int Dtype, bool Transposed, int Angles = kAnyAngles>
SENNIT_DEVICE void rotary_run(const RopeParams& p) {
  constexpr int N = kPieceChannels;
  const RopeSide& side = p.sides[blockIdx.y];
  const HeadRows &source = Transposed ? side.out : side.x, &result = Transposed ? side.dx : side.out;
  if (int64_t{blockIdx.x} * blockDim.x >= side.walk.rows * side.walk.team || !result.tokens.data) return;
  RopeTeam<Angles> team(p);
  const int heads = side.heads;
  Head<uint32_t> at(team.number, (heads + kRopeRun - 1) / kRopeRun, p.tokens);
  at.head *= kRopeRun;
  const int count = team.number < side.walk.rows ? heads - at.head : 0;
  const auto has = [&](int h, int j) { return h < count && team.channel(j) < team.end; };
  const auto index = [&](const HeadRows& of, int h, int j) {
    return at.start(of) + h * of.head_stride + team.channel(j);
  };

  Run<N> x[kRopeRun][kTeamPieces];
#pragma unroll
  for (int each = 0; each < kRopeRun * kTeamPieces; ++each) {
    const int h = each / kTeamPieces, j = each % kTeamPieces;
    if (has(h, j)) x[h][j].fetch(source.tokens.data, index(source, h, j), Dtype);
  }
  team.fetch_angles(at.token, count > 0);
  const bool has_norm = !Transposed && side.weight.data;
  Owned w;
#pragma unroll
  for (int j = 0; j < kTeamPieces; ++j) {
    if (has_norm) load_scale(w[j], side.weight, team.channel(j), team.end, p.zero_centered);
  }

#pragma unroll
  for (int h = 0; h < kRopeRun; ++h) {
    Owned u;
#pragma unroll
    for (int j = 0; j < kTeamPieces; ++j) x[h][j].unpack(u[j], Dtype);
    if (has_norm) {
      Sums sums = {};
#pragma unroll
      for (int c = 0; c < kTeamPieces * N; ++c) sums.add(u[c / N][c % N], 0.0f, 0.0f);
      const float r = team.template scales<false>(sums).r;
#pragma unroll
      for (int c = 0; c < kTeamPieces * N; ++c) u[c / N][c % N] = u[c / N][c % N] * r * w[c / N][c % N];
    }
    team.template rotate<Transposed>(u);
#pragma unroll
    for (int j = 0; j < kTeamPieces; ++j) {
      if (has(h, j)) store_run(result.tokens.data, index(result, h, j), Dtype, u[j]);
    }
  }
}

// The backward with a norm. A team walks many heads through a ring, and keeps the weight's gradient.
template <int Dtype>
SENNIT_DEVICE void rotary_normed_backward(const RopeParams& p) {
  using Io = Pieces<Dtype>;
  constexpr int N = kPieceChannels;
  const RopeSide& side = p.sides[blockIdx.y];
  const Walk& walk = side.walk;
  const bool has_norm = side.weight.data;
  RopeTeam<kAnyAngles> team(p);
  const auto head = [&](int64_t row) { return Head<uint32_t>(row, side.heads, p.tokens); };
  const auto request = [&](int stage, int64_t row) {
    const auto at = head(row);
#pragma unroll
    for (int j = 0; j < kTeamPieces; ++j) {
      const int channel = team.channel(j);
      const bool present = row < team.rows && channel < team.end;
      Io::request(Team::slot(2 * stage, j), side.x.tokens, at.start(side.x) + channel, present && has_norm);
      Io::request(Team::slot(2 * stage + 1, j), side.out.tokens, at.start(side.out) + channel, present);
    }
    Io::commit();
  };

#pragma unroll 1
  for (int stage = 0; stage < kRopeRing - 1; ++stage) request(stage, team.walker + stage * walk.walkers);
  Owned w = {}, dw = {};
#pragma unroll
  for (int j = 0; j < kTeamPieces; ++j) {
    if (has_norm) load_scale(w[j], side.weight, team.channel(j), team.end, p.zero_centered);
  }

  int stage = 0;
#pragma unroll 1
  for (int64_t base = 0; base < walk.rows; base += walk.walkers, stage = stage + 1 < kRopeRing ? stage + 1 : 0) {
    const int64_t row = base + team.walker;
    const bool present = row < team.rows;
    const auto at = head(row);
    team.fetch_angles(at.token, present);
    // After the angles, which would otherwise queue behind these copies.
    request(stage > 0 ? stage - 1 : kRopeRing - 1, row + (kRopeRing - 1) * walk.walkers);
    const auto take = [&](Owned& x, int tensor) {
#pragma unroll
      for (int j = 0; j < kTeamPieces; ++j) Run<N>{*Team::slot(2 * stage + tensor, j)}.unpack(x[j], Dtype);
    };

    Io::template wait<kRopeRing - 1>();
    Owned u, g;
    take(g, 1);
    team.rotate<true>(g);
    if (has_norm) {
      take(u, 0);
      Sums sums = {};
#pragma unroll
      for (int c = 0; c < kTeamPieces * N; ++c) sums.add(u[c / N][c % N], w[c / N][c % N], g[c / N][c % N]);
      Scales scales = team.scales<true>(sums);
      if (!present) scales = {};
#pragma unroll
      for (int c = 0; c < kTeamPieces * N; ++c) {
        const int j = c / N, i = c % N;
        dw[j][i] = fmaf(g[j][i], u[j][i] * scales.r, dw[j][i]);
        g[j][i] = scales.du(u[j][i], w[j][i], g[j][i]);
      }
    }
#pragma unroll
    for (int j = 0; j < kTeamPieces; ++j) {
      if (!present || team.channel(j) >= team.end || !side.dx.tokens.data) continue;
      Io::store(side.dx.tokens, at.start(side.dx) + team.channel(j), g[j]);
    }
  }
  Io::template wait<0>();
  team.leave_part(side.parts, dw, [&](int piece) { return team.channel(piece); });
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
