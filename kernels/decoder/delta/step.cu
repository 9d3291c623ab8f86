// A step's gated delta mixer, for any GPU and dtype.
#include "decoder/delta/step.cuh"

namespace sennit::decoder {

SENNIT_KERNEL(kDeltaThreads, 1) decoder_delta(SENNIT_PARAMS(DeltaStepParams) p) {
  delta_step<InTurn>(p, p.key_size, p.value_size, p.dtype);
}

}  // namespace sennit::decoder
