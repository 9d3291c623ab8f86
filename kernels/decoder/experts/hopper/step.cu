// The experts' kernels of a decode step in bf16, each of which overlaps those before it.
#include "decoder/experts/chosen.cuh"
#include "decoder/experts/ends.cuh"

namespace sennit::decoder::experts {

SENNIT_KERNEL(kChosenThreads, 4) decoder_hopper_score(SENNIT_PARAMS(ScoreParams) p) { score<Overlapped>(p, kBFloat16); }

SENNIT_KERNEL(kChosenThreads, 8) decoder_hopper_chosen(SENNIT_PARAMS(ChosenParams) p) {
  multiply_chosen<Overlapped>(p, kBFloat16);
}

SENNIT_KERNEL(kMixThreads, 5) decoder_hopper_mix(SENNIT_PARAMS(MixParams) p) { mix<Overlapped, 8>(p, kBFloat16); }

}  // namespace sennit::decoder::experts
