// A step's gated delta mixer in bf16 with heads of 128, which overlaps the kernels before it.
#include "decoder/delta/step.cuh"

namespace sennit::decoder {

// With half of the registers, it finds room beside the projections before it.
SENNIT_KERNEL(kDeltaThreads, 2) decoder_hopper_delta(SENNIT_PARAMS(DeltaStepParams) p) {
  delta_step<Overlapped>(p, 128, 128, kBFloat16);
}

}  // namespace sennit::decoder
