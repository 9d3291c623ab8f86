// The gated RMS norm and its backward. The gate silu(z) is the inner or the outer factor, and the other is 1:
//   u = x inner      r = rsqrt(mean(u^2) + eps)      out = (u r w + b) outer
//   g = dout outer   du = r (g w - u r^2 mean(g w u))
// A team of threads stays with one group of channels, and walks every `walkers`-th row. So weights and their gradients
// stay in registers. The backward finds r again in the same exchange as its own mean, and needs no tape.
#pragma once

#include "layer/channels.cuh"
#include "primitives/barrier.cuh"
#include "tiles/activations.cuh"

namespace sennit::layer {

// Of u^2 and of g w u.
struct alignas(8) Sums {
  float squares, products;
};

struct NormShared {
  Sums sums[2][kNormThreads / 32];
  Piece ring[kNormRingSlots][kNormPieces][kNormThreads];
};

struct Team {
  const NormParams& p;
  const int lane = threadIdx.x % p.team;
  const int number = blockIdx.x * (blockDim.x / p.team) + threadIdx.x / p.team;
  const int walker = number / p.groups;
  const int first = number % p.groups * p.group_size, end = first + p.group_size;  // channels
  // Teams past the last walker have no rows, but keep the block's barriers company.
  const int64_t rows = walker < p.walkers ? p.rows : 0;
  int turn = 0;

  SENNIT_DEVICE explicit Team(const NormParams& params) : p(params) {}

  template <bool Backward>
  static SENNIT_DEVICE void add_lanes(Sums& sums, int lanes) {
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) {
      if (bit >= lanes) break;
      sums.squares += shuffle_xor(sums.squares, bit);
      if (Backward) sums.products += shuffle_xor(sums.products, bit);
    }
  }

  struct Scales {
    float r, pull;  // du = r g w - pull u
  };

  // The whole block calls this, with each thread's share of the sums.
  template <bool Backward>
  SENNIT_DEVICE Scales scales(Sums sums) {
    add_lanes<Backward>(sums, p.team);
    if (p.team > 32) {
      Sums* warps = shared_memory<Sums[2][kNormThreads / 32]>()[turn ^= 1] + (threadIdx.x - lane) / 32;
      if (lane % 32 == 0) warps[lane / 32] = sums;
      sync_block();
      sums = lane % 16 < p.team / 32 ? warps[lane % 16] : Sums{};
      add_lanes<Backward>(sums, 16);
    }
    const float share = fast_reciprocal(p.group_size), r = fast_rsqrt(fmaf(sums.squares, share, p.eps));
    return {r, sums.products * share * r * r * r};
  }
};

// One channel of one row.
struct Gated {
  float x, slope, inner, outer, u;

  SENNIT_DEVICE Gated() {}
  SENNIT_DEVICE Gated(const NormParams& p, float input, float z) : x(input) {
    const Activation gate = silu(z);
    slope = gate.slope;
    inner = p.z.data && p.gate_first ? gate.value : 1.0f;
    outer = p.z.data && !p.gate_first ? gate.value : 1.0f;
    u = x * inner;
  }

  SENNIT_DEVICE void add_to(Sums& sums, float w, float dout) const {
    sums.squares = fmaf(u, u, sums.squares);
    sums.products = fmaf(dout * outer * w, u, sums.products);
  }
  SENNIT_DEVICE float out(float r, float w, float b) const { return fmaf(u * r, w, b) * outer; }

  SENNIT_DEVICE void differentiate(const NormParams& p, Team::Scales scales, float w, float b, float dout, float& dx,
                                   float& dz, float& dw, float& db) const {
    const float g = dout * outer, normal = u * scales.r, du = fmaf(g * w, scales.r, -scales.pull * u);
    dw = fmaf(g, normal, dw);
    db += g;
    dx = du * inner;
    dz = (p.gate_first ? du * x : dout * fmaf(normal, w, b)) * slope;
  }
};

// For bf16 and fp16: a thread's two pieces of a row wait in its ring. The backward reads them twice, because registers
// are scarcer than instructions.
template <int Dtype, bool Backward>
SENNIT_DEVICE void norm_pieces(const NormParams& p) {
  using Io = Pieces<Dtype>;
  constexpr int N = kPieceChannels, kTensors = Backward ? 3 : 2, kDepth = kNormRingSlots / kTensors;
  Team team(p);
  const auto channel = [&](int piece) { return team.first + (piece * p.team + team.lane) * N; };
  const auto slot = [&](int stage, int tensor, int piece) {
    return &shared_memory<NormShared>().ring[stage * kTensors + tensor][piece][threadIdx.x];
  };
  const auto request = [&](int stage, int64_t row) {
#pragma unroll
    for (int j = 0; j < kNormPieces; ++j) {
      const bool present = row < team.rows && channel(j) < team.end;
      Io::request(slot(stage, 0, j), p.x, Io::index(p.x, 0, row, channel(j)), present);
      Io::request(slot(stage, 1, j), p.z, Io::index(p.z, 0, row, channel(j)), present && p.z.data);
      if (Backward) Io::request(slot(stage, 2, j), p.out, Io::index(p.out, 0, row, channel(j)), present);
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
  for (int stage = 0; stage < kDepth - 1; ++stage) request(stage, team.walker + stage * p.walkers);
  float w[kNormPieces][N] = {}, b[kNormPieces][N] = {}, dw[kNormPieces][N] = {}, db[kNormPieces][N] = {};
#pragma unroll
  for (int j = 0; j < kNormPieces; ++j) {
    load_weights(w[j], p.weight, 0, channel(j), 1, team.end);
    load_weights(b[j], p.bias, 0, channel(j), 1, team.end);
  }

  int stage = 0;
#pragma unroll 1
  for (int64_t base = 0; base < p.rows; base += p.walkers, stage = stage + 1 < kDepth ? stage + 1 : 0) {
    const int64_t row = base + team.walker;
    request(stage > 0 ? stage - 1 : kDepth - 1, row + (kDepth - 1) * p.walkers);
    Io::template wait<kDepth - 1>();
    Gated gated[kNormPieces][N];
    float dout[N] = {};
    Sums sums = {};
#pragma unroll
    for (int j = 0; j < kNormPieces; ++j) {
      take(stage, j, gated[j], dout);
#pragma unroll
      for (int i = 0; i < N; ++i) gated[j][i].add_to(sums, w[j][i], dout[i]);
    }
    const Team::Scales scales = team.scales<Backward>(sums);
#pragma unroll
    for (int j = 0; j < kNormPieces; ++j) {
      if (row >= team.rows || channel(j) >= team.end) continue;
      const auto write = [&](const ChannelRows& of, const float (&values)[N]) {
        if (of.data) Io::store(of, Io::index(of, 0, row, channel(j)), values);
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
      } else {
#pragma unroll
        for (int i = 0; i < N; ++i) first[i] = gated[j][i].out(scales.r, w[j][i], b[j][i]);
        write(p.out, first);
      }
    }
  }
  Io::template wait<0>();
#pragma unroll
  for (int j = 0; j < kNormPieces; ++j) {
    if (!Backward || team.walker >= p.walkers || channel(j) >= team.end) continue;
    const int64_t place = int64_t{team.walker} * p.groups * p.group_size + channel(j);
    if (p.parts[0]) write_floats(p.parts[0] + place, dw[j]);
    if (p.parts[1]) write_floats(p.parts[1] + place, db[j]);
  }
}

// For any dtypes, strides and group size: each row is read twice, and the partial sums grow in memory.
template <bool Backward>
SENNIT_DEVICE void norm_singles(const NormParams& p) {
  Team team(p);
  for (int64_t base = 0; base < p.rows; base += p.walkers) {
    const int64_t row = base + team.walker;
    const int end = row < team.rows ? team.end : 0;
    const auto read = [&](const ChannelRows& of, int channel) {
      return of.data ? load_float(of.data, Singles::index(of, 0, row, channel), of.dtype) : 0.0f;
    };
    const auto write = [&](const ChannelRows& of, int channel, float value) {
      if (of.data) store_float(of.data, Singles::index(of, 0, row, channel), of.dtype, value);
    };
    Sums sums = {};
#pragma unroll 1
    for (int c = team.first + team.lane; c < end; c += p.team) {
      Gated(p, read(p.x, c), read(p.z, c)).add_to(sums, read(p.weight, c), Backward ? read(p.out, c) : 0.0f);
    }
    const Team::Scales scales = team.scales<Backward>(sums);
#pragma unroll 1
    for (int c = team.first + team.lane; c < end; c += p.team) {
      const Gated gated(p, read(p.x, c), read(p.z, c));
      const float w = read(p.weight, c), b = read(p.bias, c);
      if (!Backward) {
        write(p.out, c, gated.out(scales.r, w, b));
        continue;
      }
      float dx, dz, shares[2] = {};
      gated.differentiate(p, scales, w, b, read(p.out, c), dx, dz, shares[0], shares[1]);
      write(p.dx, c, dx);
      write(p.dz, c, dz);
      const int64_t place = int64_t{team.walker} * p.groups * p.group_size + c;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (p.parts[i]) p.parts[i][place] = shares[i] + (base > 0 ? p.parts[i][place] : 0.0f);
      }
    }
  }
}

}  // namespace sennit::layer
