// A warp finds the steps d of some consecutive tokens of one head, and their levels: the running sums of d A, in bits.
// The decay from one token to another is 2 to the difference of their levels.
#pragma once

#include "ssd/hopper/params.cuh"
#include "ssd/running_sums.cuh"
#include "ssd/step.cuh"
#include "tiles/runs.cuh"

namespace sennit::ssd::hopper {

// What all tokens of one head in one row share.
struct HeadSteps {
  int64_t first;  // the index of its dt at token 0
  float a, bias;

  SENNIT_DEVICE HeadSteps(const Steps& from, int row, int head)
      : first(row_index(from.dt, row, 0, head)),
        a(load_or_zero(from.a, head)),
        bias(load_or_zero(from.dt_bias, head)) {}
};

// Each lane has `Count` neighbouring tokens.
template <int Count>
struct Decay {
  float steps[Count];
  float levels[Count];

  // From `length` on, the steps are 0 and the levels stay flat.
  SENNIT_DEVICE Decay(const Steps& from, const HeadSteps& head, int begin, int length) {
    const int first = Count * lane_index();
    // Each load meets 32 lines, so the usual dtype has a way of its own, with a third of the loads.
    const auto load = [&](int dtype) {
      Element raw[Count];
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        if (first + i < length)
          raw[i].fetch(from.dt.data, head.first + (begin + first + i) * from.dt.token_stride, dtype);
      }
#pragma unroll
      for (int i = 0; i < Count; ++i) steps[i] = raw[i].value(dtype);
    };
    from.dt.dtype == kBFloat16 ? load(kBFloat16) : load(from.dt.dtype);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const float step = activate_step(steps[i] + head.bias, from.rule).value;
      const bool inside = first + i < length;
      steps[i] = inside ? step : 0.0f;
      levels[i] = inside ? log2_decay(step, head.a) : 0.0f;
    }
    running_sums(levels);
  }
};

}  // namespace sennit::ssd::hopper
