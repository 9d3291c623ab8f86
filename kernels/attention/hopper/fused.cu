// The passes that give all three gradients from five products. dQ's sums have no fixed order.
#include "attention/hopper/keys.cuh"

namespace sennit::attention::hopper {

template <Format F>
using Fused64 = Keys<F, 64, kKeyStep64, 3, 2, true, 0>;
template <Format F>
using Fused96 = Keys<F, 96, kKeyStep, 3, 3, true, 6>;
template <Format F>
using Fused128 = Keys<F, 128, kKeyStep, 3, 3, true, 2>;

SENNIT_KERNEL(kTwoWorkers, 1) attention_fused_64_bf16(SENNIT_PARAMS(PassParams) p) { keys<Fused64<kBf16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_fused_64_fp16(SENNIT_PARAMS(PassParams) p) { keys<Fused64<kFp16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_fused_96_bf16(SENNIT_PARAMS(PassParams) p) { keys<Fused96<kBf16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_fused_96_fp16(SENNIT_PARAMS(PassParams) p) { keys<Fused96<kFp16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_fused_128_bf16(SENNIT_PARAMS(PassParams) p) { keys<Fused128<kBf16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_fused_128_fp16(SENNIT_PARAMS(PassParams) p) { keys<Fused128<kFp16>>(p); }

}  // namespace sennit::attention::hopper
