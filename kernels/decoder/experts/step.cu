// The experts' kernels of a decode step, for any GPU.
#include "decoder/experts/chosen.cuh"

namespace sennit::decoder::experts {

SENNIT_KERNEL(kChosenThreads, 2) decoder_chosen(SENNIT_PARAMS(ChosenParams) p) { multiply_chosen<InTurn>(p, p.dtype); }

SENNIT_KERNEL(kMixThreads, 1) decoder_mix(SENNIT_PARAMS(MixParams) p) { mix<InTurn>(p, p.dtype); }

}  // namespace sennit::decoder::experts
