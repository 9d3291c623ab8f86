// The kernels of a decode step, for any GPU and dtype.
#include "decoder/delta_step.cuh"
#include "decoder/matvec.cuh"
#include "decoder/rotary.cuh"

namespace sennit::decoder {

SENNIT_KERNEL(kMatvecThreads, 4) decoder_matvec(SENNIT_PARAMS(MatvecParams) p) { multiply<InTurn>(p, p.dtype); }

SENNIT_KERNEL(kDeltaThreads, 1) decoder_delta(SENNIT_PARAMS(DeltaStepParams) p) { delta_step<InTurn>(p, p.dtype); }

SENNIT_KERNEL(kHeadThreads, 1) decoder_rotary(SENNIT_PARAMS(RotaryParams) p) { rotate_heads<InTurn>(p); }

}  // namespace sennit::decoder
