// What lies between an expert's two products, where they cannot end in it. A warp has one sorted row.
#include "experts/portable/params.cuh"
#include "experts/unit.cuh"
#include "tiles/runs.cuh"

namespace sennit::experts::portable {
namespace {

// Calls visit(gate, up, scale, index in `projected`, index in `hidden`), and returns the row, or -1 if it is unused.
template <class Visit>
SENNIT_DEVICE int for_row(const ExpertUnitParams& p, Visit visit) {
  const ExpertUnit& unit = p.unit;
  const int row = blockIdx.x * (kUnitThreads / 32) + threadIdx.x / 32;
  if (row >= p.schedule.starts[p.schedule.experts]) return -1;
  const float scale = p.schedule.scales[row];
  const int64_t first = int64_t{row} * unit.width;
  for (int i = threadIdx.x % 32; i < unit.width; i += 32) {
    const int64_t at = (unit.gated ? 2 * first : first) + i;
    const float up = unit.gated ? load_float(unit.projected, at + unit.width, p.dtype) : 1.0f;
    visit(load_float(unit.projected, at, p.dtype), up, scale, at, first + i);
  }
  return row;
}

}  // namespace

SENNIT_KERNEL(kUnitThreads, 8) experts_unit(SENNIT_PARAMS(ExpertUnitParams) p) {
  for_row(p, [&](float gate, float up, float scale, int64_t, int64_t own) {
    store_float(p.unit.hidden, own, p.dtype, hidden_of(gate, up, scale, p.unit.relu2));
  });
}

// `hidden` holds its gradient, and gets its value again.
SENNIT_KERNEL(kUnitThreads, 8) experts_unit_backward(SENNIT_PARAMS(ExpertUnitParams) p) {
  const ExpertUnit& unit = p.unit;
  float d_scale = 0.0f;
  const int row = for_row(p, [&](float gate, float up, float scale, int64_t at, int64_t own) {
    const UnitGradients d = unit_gradients(gate, up, scale, load_float(unit.hidden, own, p.dtype), unit.relu2);
    store_float(unit.d_projected, at, p.dtype, d.gate);
    if (unit.gated) store_float(unit.d_projected, at + unit.width, p.dtype, d.up);
    store_float(unit.hidden, own, p.dtype, d.hidden);
    d_scale += d.scale;
  });
  d_scale = sum_lanes<1, 32>(d_scale);
  if (row >= 0 && threadIdx.x % 32 == 0) unit.d_scales[row] = d_scale;
}

}  // namespace sennit::experts::portable
