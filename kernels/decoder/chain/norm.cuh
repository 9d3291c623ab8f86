// The RMS norm of bf16, in the order of summation of layer/team.cuh.
#pragma once

#include "decoder/common.cuh"
#include "layer/team.cuh"

namespace sennit::decoder {

constexpr int kTeamWarps = layer::kTeamThreads / 32;

// What thread `lane` of a team holds of a row.
struct NormShare {
  int channels[layer::kTeamPieces];  // negative for a piece past the end
  layer::Owned w, u;

  static SENNIT_DEVICE int channel(int piece, int lane, int team, int columns) {
    const int first = (piece * team + lane) * kRun;
    return lane < team && first < columns ? first : -1;
  }

  SENNIT_DEVICE NormShare(const NormWeight& norm, int lane, int team, int columns)
      : NormShare(norm, {channel(0, lane, team, columns), channel(1, lane, team, columns)}) {}

  SENNIT_DEVICE NormShare(const NormWeight& norm, const int (&own)[layer::kTeamPieces]) : channels{own[0], own[1]} {
#pragma unroll
    for (int j = 0; j < layer::kTeamPieces; ++j) {
      Run<kRun> run;
      if (channels[j] >= 0 && norm.weight.data) run.fetch(norm.weight.data, channels[j], norm.weight.dtype);
      run.unpack(w[j], norm.weight.dtype);
#pragma unroll
      for (float& each : w[j]) each += norm.offset;
    }
  }

  SENNIT_DEVICE void load(const uint16_t* row) {
    Run<kRun> runs[layer::kTeamPieces];
#pragma unroll
    for (int j = 0; j < layer::kTeamPieces; ++j) {
      if (channels[j] >= 0) runs[j].fetch(row, channels[j], kBFloat16);
    }
#pragma unroll
    for (int j = 0; j < layer::kTeamPieces; ++j) runs[j].unpack(u[j], kBFloat16);
  }

  // Over so many neighbouring lanes.
  SENNIT_DEVICE float squares(int lanes = 32) const {
    layer::Sums sums = {};
#pragma unroll
    for (int i = 0; i < layer::kTeamPieces * kRun; ++i) sums.add(u[i / kRun][i % kRun], 0.0f, 0.0f);
    layer::Team::add_lanes<false>(sums, lanes);
    return sums.squares;
  }

  // `warps` has each warp's squares, and zeros after the team's last. `place` gives a channel's address.
  template <class Place>
  SENNIT_DEVICE void store(const float* warps, int columns, float eps, Place place) {
    float sums[kTeamWarps];
    read_floats(sums, warps);
#pragma unroll
    for (int bit = 1; bit < kTeamWarps; bit *= 2) {
#pragma unroll
      for (int i = 0; i < kTeamWarps; i += 2 * bit) sums[i] += sums[i + bit];
    }
    const float r = inverse_rms(sums[0], columns, eps);
#pragma unroll
    for (int j = 0; j < layer::kTeamPieces; ++j) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) u[j][i] = fmaf(u[j][i] * r, w[j][i], 0.0f);
      if (channels[j] >= 0) store_run(place(channels[j]), 0, kBFloat16, u[j]);
    }
  }
};

}  // namespace sennit::decoder
