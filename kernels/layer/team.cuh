// A team of threads stays with one group of channels, and walks every `walkers`-th row. So weights and their gradients
// stay in registers. It finds a row's norm, and what the backward needs, in one exchange:
//   r = rsqrt(mean(u^2) + eps)      du = r (g w - u r^2 mean(g w u)), where g is the gradient of u r w
#pragma once

#include "layer/channels.cuh"
#include "primitives/barrier.cuh"

namespace sennit::layer {

// Of u^2 and of g w u.
struct alignas(8) Sums {
  float squares, products;

  SENNIT_DEVICE void add(float u, float w, float g) {
    squares = fmaf(u, u, squares);
    products = fmaf(g * w, u, products);
  }
};

struct Scales {
  float r, pull;

  SENNIT_DEVICE float du(float u, float w, float g) const { return fmaf(g * w, r, -pull * u); }
};

// A thread's values of one row.
using Owned = float[kTeamPieces][kPieceChannels];

struct Team {
  const Walk& p;
  const bool is_whole;  // The kernel knows that there is one group.
  const int lane = threadIdx.x % p.team;
  const int number = blockIdx.x * (blockDim.x / p.team) + threadIdx.x / p.team;
  const int walker = is_whole ? number : number / p.groups;
  const int first = is_whole ? 0 : number % p.groups * p.group_size, end = first + p.group_size;  // channels
  // Teams past the last walker have no rows, but keep the block's barriers company.
  const int64_t rows = walker < p.walkers ? p.rows : 0;
  int turn = 0;

  SENNIT_DEVICE explicit Team(const Walk& walk, bool whole = false) : p(walk), is_whole(whole) {}

  // The first channel of one of this thread's pieces.
  SENNIT_DEVICE int channel(int piece) const { return first + (piece * p.team + lane) * kPieceChannels; }

  // This thread's place for a piece in a slot of the ring, which follows the sums.
  static SENNIT_DEVICE Piece* slot(int index, int piece) {
    return &shared_memory<Piece>() + kTeamSumBytes / sizeof(Piece) + (index * kTeamPieces + piece) * kTeamThreads +
           threadIdx.x;
  }

  template <bool Backward>
  static SENNIT_DEVICE void add_lanes(Sums& sums, int lanes) {
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) {
      if (bit >= lanes) break;
      sums.squares += shuffle_xor(sums.squares, bit);
      if (Backward) sums.products += shuffle_xor(sums.products, bit);
    }
  }

  // The whole block calls this, with each thread's share of the sums. Teams that wait `Apart` drift, so that one's
  // arithmetic hides another's latency, but the named barriers let few blocks share a multiprocessor.
  template <bool Backward, bool Apart = false>
  SENNIT_DEVICE Scales scales(Sums sums) {
    add_lanes<Backward>(sums, p.team);
    if (p.team > 32) {
      Sums* warps = shared_memory<Sums[2][kTeamThreads / 32]>()[turn ^= 1] + (threadIdx.x - lane) / 32;
      if (lane % 32 == 0) warps[lane / 32] = sums;
      Apart ? sync_named(1 + threadIdx.x / p.team, p.team) : sync_block();
      sums = lane % 16 < p.team / 32 ? warps[lane % 16] : Sums{};
      add_lanes<Backward>(sums, 16);
    }
    const float share = fast_reciprocal(p.group_size), r = fast_rsqrt(fmaf(sums.squares, share, p.eps));
    return {r, sums.products * share * r * r * r};
  }

  // Adds up `shares` over the block's teams, into the block's row of `parts`. The whole block calls this once its
  // copies have landed, since it takes the ring's first two slots. There is one group, and a piece past its end is
  // skipped.
  template <class Channel>
  SENNIT_DEVICE void leave_part(float* parts, const Owned& shares, Channel channel) const {
    if (!parts) return;
    float* table = &shared_memory<float>() + kTeamSumBytes / sizeof(float);
    sync_block();
#pragma unroll
    for (int j = 0; j < kTeamPieces; ++j) {
      if (channel(j) < end) write_floats(table + threadIdx.x / p.team * end + channel(j), shares[j]);
    }
    sync_block();
    const int teams = blockDim.x / p.team;
    for (int c = threadIdx.x; c < end; c += blockDim.x) {
      float sum = 0.0f;
#pragma unroll 4
      for (int team = 0; team < teams; ++team) sum += table[team * end + c];
      parts[int64_t{blockIdx.x} * end + c] = sum;
    }
  }
};

// A piece of a norm's weight, with the 1 that a zero-centred one lacks.
SENNIT_DEVICE void load_scale(float (&w)[kPieceChannels], const ChannelRows& of, int first, int end, bool centred) {
  if (of.channel_stride == 1 && reinterpret_cast<uint64_t>(of.data) % sizeof(Piece) == 0) {
    Run<kPieceChannels> run;
    if (first < end) run.fetch(of.data, first, of.dtype);
    run.unpack(w, of.dtype);
  } else {
    load_weights(w, of, 0, first, 1, end);
  }
  if (!centred) return;
#pragma unroll
  for (float& each : w) each += 1.0f;
}

}  // namespace sennit::layer
