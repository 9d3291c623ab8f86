// A gate in bf16 for a decode step, whose kernels overlap those before them.
#include "layer/glu.cuh"
#include "primitives/grid.cuh"

namespace sennit::layer {

SENNIT_KERNEL(kGluThreads, 4) layer_glu_overlapped(SENNIT_PARAMS(GluParams) p) {
  release_next_grid();
  wait_for_previous_grid();
  glu_pieces<kBFloat16, false>(p);
}

}  // namespace sennit::layer
