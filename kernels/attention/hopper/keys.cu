// The passes that give dK and dV, and leave dQ to a pass of its own.
#include "attention/hopper/keys.cuh"
#include "attention/hopper/wide_keys.cuh"

namespace sennit::attention::hopper {

template <Format F>
using Keys64 = Keys<F, 64, kKeyStep64, 4, 4, false, 0>;
template <Format F>
using Keys96 = Keys<F, 96, kKeyStep, 4, 4, false, 6>;
template <Format F>
using Keys128 = Keys<F, 128, kKeyStep, 4, 4, false, 2>;
template <Format F>
using Keys192 = WideKeys<F, 192, 128, 4, 8>;
template <Format F>
using Keys256 = WideKeys<F, 256, 256, 2, 8>;

SENNIT_KERNEL(kTwoWorkers, 1) attention_keys_64_bf16(SENNIT_PARAMS(PassParams) p) { keys<Keys64<kBf16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_keys_64_fp16(SENNIT_PARAMS(PassParams) p) { keys<Keys64<kFp16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_keys_96_bf16(SENNIT_PARAMS(PassParams) p) { keys<Keys96<kBf16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_keys_96_fp16(SENNIT_PARAMS(PassParams) p) { keys<Keys96<kFp16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_keys_128_bf16(SENNIT_PARAMS(PassParams) p) { keys<Keys128<kBf16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_keys_128_fp16(SENNIT_PARAMS(PassParams) p) { keys<Keys128<kFp16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_keys_192_bf16(SENNIT_PARAMS(PassParams) p) { wide_keys<Keys192<kBf16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_keys_192_fp16(SENNIT_PARAMS(PassParams) p) { wide_keys<Keys192<kFp16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_keys_256_bf16(SENNIT_PARAMS(PassParams) p) { wide_keys<Keys256<kBf16>>(p); }
SENNIT_KERNEL(kTwoWorkers, 1) attention_keys_256_fp16(SENNIT_PARAMS(PassParams) p) { wide_keys<Keys256<kFp16>>(p); }

}  // namespace sennit::attention::hopper
