// The experts' kernels of a decode step, for any GPU.
#include "decoder/experts/chosen.cuh"
#include "decoder/experts/ends.cuh"

namespace sennit::decoder::experts {

SENNIT_KERNEL(kChosenThreads, 4) decoder_score(SENNIT_PARAMS(ScoreParams) p) { score<InTurn>(p, half_dtype(p.dtype)); }

SENNIT_KERNEL(kChosenThreads, 4) decoder_chosen(SENNIT_PARAMS(ChosenParams) p) {
  multiply_chosen<InTurn>(p, half_dtype(p.dtype));
}

SENNIT_KERNEL(kMixThreads, 4) decoder_mix(SENNIT_PARAMS(MixParams) p) { mix<InTurn, 2>(p, p.dtype); }

}  // namespace sennit::decoder::experts
