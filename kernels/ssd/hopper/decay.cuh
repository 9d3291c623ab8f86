// A warp finds the steps d of some consecutive tokens of one head, and their levels: the running sums of d A, in bits.
// The decay from one token to another is 2 to the difference of their levels.
#pragma once

#include "ssd/hopper/params.cuh"
#include "ssd/running_sums.cuh"
#include "ssd/step.cuh"
#include "tiles/runs.cuh"

namespace sennit::ssd::hopper {

// Nothing survives this fall in fp32. A longer one would only cost the later levels their digits.
constexpr float kSteepestFall = -127.0f;

// Each lane has `Count` neighbouring tokens.
template <int Count>
struct Decay {
  float steps[Count];
  float levels[Count];

  // From `length` on, the steps are 0 and the levels stay flat.
  SENNIT_DEVICE Decay(const Steps& from, int row, int begin, int length, int head) {
    const int first = Count * lane_index();
    Element raw[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (first + i < length)
        raw[i].fetch(from.dt.data, row_index(from.dt, row, begin + first + i, head), from.dt.dtype);
    }
    const float rate = load_or_zero(from.a, head) * kLog2E, bias = load_or_zero(from.dt_bias, head);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const float step = activate_step(raw[i].value(from.dt.dtype) + bias, from.rule).value, fall = step * rate;
      const bool inside = first + i < length;
      steps[i] = inside ? step : 0.0f;
      levels[i] = !inside ? 0.0f : fall < kSteepestFall ? kSteepestFall : fall;
    }
    running_sums(levels);
  }
};

}  // namespace sennit::ssd::hopper
