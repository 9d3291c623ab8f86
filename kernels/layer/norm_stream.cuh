// The norm of the residual stream, which has one group and no gate:
//   sum = u = x + residual, rounded      out = u r w + b      dx = dresidual = du + dsum
// Each tensor is bf16, fp16 or fp32 by itself, so the host lays out the backward's ring and picks its depth.
#pragma once

#include "layer/team.cuh"

namespace sennit::layer {

// Moves pieces whose dtype is known at run time. A piece of fp32 is two accesses, each of which would cover half of a
// sector. So two neighbouring lanes move the first one's piece together, then the second one's, and trade halves.
// All lanes of a warp make each call. Channels from `end` on are absent.
template <bool AllBf16>
struct Mixed {
  const Stack row;
  const int end;

  static SENNIT_DEVICE int dtype_of(const ChannelRows& of) { return AllBf16 ? kBFloat16 : of.dtype; }
  static SENNIT_DEVICE bool is_odd() { return threadIdx.x % 2; }
  static SENNIT_DEVICE int quad(int channel, int half) { return channel + 8 * half - 4 * is_odd(); }

  static SENNIT_DEVICE void trade(Run<kPieceChannels>& run) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t other = shuffle_xor(is_odd() ? run.first.at[i] : run.second.at[i], 1);
      run.first.at[i] = is_odd() ? other : run.first.at[i];
      run.second.at[i] = is_odd() ? run.second.at[i] : other;
    }
  }

  SENNIT_DEVICE void fetch(Run<kPieceChannels> (&runs)[kTeamPieces], const Team& team, const ChannelRows& of) const {
#pragma unroll
    for (int j = 0; j < kTeamPieces; ++j) {
      if (of.data && team.channel(j) < end) runs[j].fetch(of.data, row.start(of) + team.channel(j), dtype_of(of));
    }
  }

  // The same for bf16 that is not null. An absent piece reads the tensor's first and drops that, since the compiler
  // waits for a lone tensor's load in its branch, before it issues the next.
  SENNIT_DEVICE void fetch_lone(Run<kPieceChannels> (&runs)[kTeamPieces], const Team& team,
                                const ChannelRows& of) const {
#pragma unroll
    for (int j = 0; j < kTeamPieces; ++j) {
      runs[j].fetch(of.data, team.channel(j) < end ? row.start(of) + team.channel(j) : 0, kBFloat16);
    }
#pragma unroll
    for (int j = 0; j < kTeamPieces; ++j) {
      if (team.channel(j) >= end) runs[j] = {};
    }
  }

  SENNIT_DEVICE void request(const Team& team, int slot, const ChannelRows& of) const {
    if (!of.data) return;
    const int64_t start = row.start(of);
#pragma unroll
    for (int j = 0; j < kTeamPieces; ++j) {
      if (dtype_of(of) != kFloat32) {
        Pieces<kBFloat16>::request(Team::slot(slot, j), of, start + team.channel(j), team.channel(j) < end);
        continue;
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int c = quad(team.channel(j), half);
        copy_async(shared_address(Team::slot(slot + half, j)), static_cast<const float*>(of.data) + start + c, c < end);
      }
    }
  }

  static SENNIT_DEVICE void take(float (&x)[kPieceChannels], int slot, int piece, const ChannelRows& of) {
    const int dtype = dtype_of(of);
    Run<kPieceChannels> run = {*Team::slot(slot, piece)};
    if (dtype == kFloat32) {
      run.second = *Team::slot(slot + 1, piece);
      trade(run);
    }
    run.unpack(x, dtype);
  }

  SENNIT_DEVICE void store(const ChannelRows& of, int channel, const float (&x)[kPieceChannels]) const {
    if (!of.data) return;
    const int64_t start = row.start(of);
    if (dtype_of(of) != kFloat32) {
      if (channel < end) store_run(of.data, start + channel, dtype_of(of), x);
      return;
    }
    Run<kPieceChannels> run;
#pragma unroll
    for (int i = 0; i < 4; ++i) run.first.at[i] = float_bits(x[i]), run.second.at[i] = float_bits(x[i + 4]);
    trade(run);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int c = quad(channel, half);
      if (c < end) *reinterpret_cast<Piece*>(static_cast<float*>(of.data) + start + c) = half ? run.second : run.first;
    }
  }
};

// A team takes one row, straight into registers. Many small blocks keep memory busier than a ring does. Without `Adds`
// there is neither a residual nor a sum, and the row waits in its own dtype, so that more threads have registers.
template <bool AllBf16, bool Adds = true>
SENNIT_DEVICE void norm_stream_forward(const NormParams& p) {
  using Io = Mixed<AllBf16>;
  constexpr int N = kPieceChannels;
  Team team(p.walk, true);
  const Io io{Stack::narrow(team.walker, p.inner), team.walker < team.rows ? team.end : 0};
  Run<N> x[kTeamPieces], residual[kTeamPieces];
  Adds ? io.fetch(x, team, p.x) : io.fetch_lone(x, team, p.x);
  if (Adds) io.fetch(residual, team, p.residual);
  Owned u;
  Sums sums = {};
#pragma unroll
  for (int j = 0; j < kTeamPieces; ++j) {
    x[j].unpack(u[j], Io::dtype_of(p.x));
    if (Adds && p.residual.data) {
      float term[N];
      residual[j].unpack(term, Io::dtype_of(p.residual));
      add(u[j], term);
      round_run(u[j], AllBf16 ? kBFloat16 : p.sum_dtype);
    }
    if (Adds) io.store(p.sum, team.channel(j), u[j]);
#pragma unroll
    for (int i = 0; i < N; ++i) sums.add(u[j][i], 0.0f, 0.0f);
  }
  const float r = team.scales<false>(sums).r;
#pragma unroll
  for (int j = 0; j < kTeamPieces; ++j) {
    float w[N], b[N] = {};
    load_scale(w, p.weight, team.channel(j), team.end, p.zero_centered);
    if (!AllBf16) load_weights(b, p.bias, 0, team.channel(j), 1, team.end);
    if (!Adds) {
#pragma unroll
      for (uint32_t& pair : x[j].first.at) pair = afresh(pair);
      x[j].unpack(u[j], kBFloat16);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) u[j][i] = fmaf(u[j][i] * r, w[i], b[i]);
    io.store(p.out, team.channel(j), u[j]);
  }
}

template <bool AllBf16, bool Bias>
SENNIT_DEVICE void norm_stream_backward(const NormParams& p) {
  using Io = Mixed<AllBf16>;
  constexpr int N = kPieceChannels;
  const StreamRing& ring = p.ring;
  Team team(p.walk, true);
  const auto at = [&](int64_t row) { return Io{Stack::narrow(row, p.inner), row < team.rows ? team.end : 0}; };
  const auto request = [&](int stage, int64_t row) {
    const Io io = at(row);
    io.request(team, stage * ring.stage, p.x);
    io.request(team, stage * ring.stage + ring.residual, p.residual);
    io.request(team, stage * ring.stage + ring.out, p.out);
    io.request(team, stage * ring.stage + ring.sum, p.sum);
    copy_commit();
  };

  request(0, team.walker);
  Owned w, dw = {}, db = {};
#pragma unroll
  for (int j = 0; j < kTeamPieces; ++j) load_scale(w[j], p.weight, team.channel(j), team.end, p.zero_centered);
  // After the weights, which would otherwise queue behind all of these copies.
#pragma unroll 1
  for (int stage = 1; stage < ring.depth; ++stage) request(stage, team.walker + stage * p.walk.walkers);

  int stage = 0;
#pragma unroll 1
  for (int64_t base = 0; base < p.walk.rows; base += p.walk.walkers, stage = stage + 1 < ring.depth ? stage + 1 : 0) {
    const int64_t row = base + team.walker;
    const Io io = at(row);
    const int slot = stage * ring.stage;
    ring.depth == kStreamDepth ? copy_wait<kStreamDepth - 1>() : copy_wait<0>();
    Owned u, g;
    Sums sums = {};
#pragma unroll
    for (int j = 0; j < kTeamPieces; ++j) {
      Io::take(u[j], slot, j, p.x);
      if (p.residual.data) {
        float residual[N];
        Io::take(residual, slot + ring.residual, j, p.residual);
        add(u[j], residual);
        round_run(u[j], AllBf16 ? kBFloat16 : p.sum_dtype);
      }
      Io::take(g[j], slot + ring.out, j, p.out);
#pragma unroll
      for (int i = 0; i < N; ++i) sums.add(u[j][i], w[j][i], g[j][i]);
    }
    Scales scales = team.scales<true, true>(sums);
    if (row >= team.rows) scales = {};
#pragma unroll
    for (int j = 0; j < kTeamPieces; ++j) {
      float result[N];
      if (p.again.data) {
        float b[N] = {};  // There are no registers in which to keep it.
        if (Bias) load_weights(b, p.bias, 0, afresh(team.channel(j)), 1, team.end);
#pragma unroll
        for (int i = 0; i < N; ++i) result[i] = fmaf(u[j][i] * scales.r, w[j][i], b[i]);
        io.store(p.again, team.channel(j), result);
      }
#pragma unroll
      for (int i = 0; i < N; ++i) {
        result[i] = scales.du(u[j][i], w[j][i], g[j][i]);
        dw[j][i] = fmaf(g[j][i], u[j][i] * scales.r, dw[j][i]);
        db[j][i] += g[j][i];
      }
      if (p.sum.data) {
        float dsum[N];
        Io::take(dsum, slot + ring.sum, j, p.sum);
        add(result, dsum);
      }
      io.store(p.dx, team.channel(j), result);
      io.store(p.dresidual, team.channel(j), result);
    }
    request(stage, row + ring.depth * p.walk.walkers);
  }
  copy_wait<0>();
  const auto channel = [&](int piece) { return team.channel(piece); };
  team.leave_part(p.parts[0], dw, channel);
  if (Bias) team.leave_part(p.parts[1], db, channel);
}

}  // namespace sennit::layer
