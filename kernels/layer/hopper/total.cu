// The sum of partial sums, which takes its multiprocessors while their kernel ends. That hides half of its time.
#include "layer/total.cuh"
#include "primitives/grid.cuh"

namespace sennit::layer {

SENNIT_KERNEL(32 * kTotalLanes, 1) layer_total_overlapped(SENNIT_PARAMS(TotalParams) p) {
  wait_for_previous_grid();
  add_up_parts(p);
}

}  // namespace sennit::layer
