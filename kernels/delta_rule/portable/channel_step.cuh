// Takes a slab through staged tokens one by one, where each key channel has a decay of its own.
#pragma once

#include "delta_rule/portable/slab.cuh"

namespace sennit::delta_rule::portable {

template <int Width>
struct ChannelStep {
  static constexpr bool kScalarGate = false;
  static constexpr int kWidth = Width;
  static constexpr int kHeight = kPortableLines;
  using State = Slab<Width>;

  float q[kPortableStep][Width];
  float k[kPortableStep][Width];
  float decay[kPortableStep][Width];
  float source[kPortableStep][kHeight];
  float result[kPortableStep][kHeight];
  float error[kPortableStep][kHeight];
  float b[kPortableStep];

  template <bool Reverse>
  SENNIT_DEVICE void advance(State& state, int t) {
    typename State::Along query, key, decays;
    typename State::Across written;
    State::read_along(query, q[t]);
    State::read_along(key, k[t]);
    State::read_along(decays, decay[t]);
    float own_error, own_result;
    if constexpr (Reverse) {
      typename State::Across d_o;
      State::read_across(d_o, source[t]);
      state.add_outer(d_o, query);
      own_error = state.project(key);
      own_result = b[t] * own_error;
      State::spread(written, own_result);
      state.subtract_outer(written, key);
      state.scale(decays);
    } else {
      state.scale(decays);
      own_error = source[t][State::line(0)] - state.project(key);
      State::spread(written, b[t] * own_error);
      state.add_outer(written, key);
      own_result = state.project(query);
    }
    if (State::leads()) {
      error[t][State::line(0)] = own_error;
      result[t][State::line(0)] = own_result;
    }
  }
};

}  // namespace sennit::delta_rule::portable
