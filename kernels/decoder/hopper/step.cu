// The kernels of a decode step in bf16, each of which overlaps those before it.
#include "decoder/delta_step.cuh"
#include "decoder/matvec.cuh"
#include "decoder/rotary.cuh"

namespace sennit::decoder {

SENNIT_KERNEL(kMatvecThreads, 8) decoder_hopper_matvec(SENNIT_PARAMS(MatvecParams) p) {
  multiply<Overlapped>(p, kBFloat16);
}

// With half of the registers, it finds room beside the projections before it.
SENNIT_KERNEL(kDeltaThreads, 2) decoder_hopper_delta(SENNIT_PARAMS(DeltaStepParams) p) {
  delta_step<Overlapped>(p, kBFloat16);
}

SENNIT_KERNEL(kHeadThreads, 1) decoder_hopper_rotary(SENNIT_PARAMS(RotaryParams) p) { rotate_heads<Overlapped>(p); }

}  // namespace sennit::decoder
