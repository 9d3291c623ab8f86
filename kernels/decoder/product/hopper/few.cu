// The products of a few tokens in bf16, each of which overlaps the kernels before it.
#include "decoder/product/few.cuh"
#include "decoder/product/rows.cuh"

namespace sennit::decoder {

SENNIT_KERNEL(kFewThreads, 2) decoder_hopper_few_1(SENNIT_PARAMS(FewParams) p) {
  multiply_few<Overlapped, 1, false>(p, kBFloat16);
}

SENNIT_KERNEL(kFewThreads, 3) decoder_hopper_few_2(SENNIT_PARAMS(FewParams) p) {
  multiply_few<Overlapped, 2, false>(p, kBFloat16);
}

SENNIT_KERNEL(kFewThreads, 2) decoder_hopper_few_4(SENNIT_PARAMS(FewParams) p) {
  multiply_few<Overlapped, 4, false>(p, kBFloat16);
}

SENNIT_KERNEL(kFewThreads, 4) decoder_hopper_whole_1(SENNIT_PARAMS(FewParams) p) {
  multiply_few<Overlapped, 1, true>(p, kBFloat16);
}

SENNIT_KERNEL(kFewThreads, 4) decoder_hopper_whole_2(SENNIT_PARAMS(FewParams) p) {
  multiply_few<Overlapped, 2, true>(p, kBFloat16);
}

SENNIT_KERNEL(kFewThreads, 3) decoder_hopper_whole_4(SENNIT_PARAMS(FewParams) p) {
  multiply_few<Overlapped, 4, true>(p, kBFloat16);
}

SENNIT_KERNEL(kShrinkThreads, 3) decoder_hopper_shrink(SENNIT_PARAMS(ShrinkParams) p) {
  shrink<Overlapped>(p, kBFloat16);
}

SENNIT_KERNEL(kSettleThreads, 1) decoder_hopper_settle(SENNIT_PARAMS(SettleParams) p) {
  settle<Overlapped>(p, kBFloat16);
}

}  // namespace sennit::decoder
