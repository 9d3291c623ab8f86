// What a scan takes and a model does not hold: each head's rate -exp(A_log), and the sequences' numbers.
#include "decoder/mamba/params.cuh"
#include "primitives/trigonometry.cuh"
#include "tiles/elements.cuh"

namespace sennit::decoder::mamba {

SENNIT_KERNEL(kRatesThreads, 1) decoder_rates(SENNIT_PARAMS(RatesParams) p) {
  const int i = blockIdx.x * kRatesThreads + threadIdx.x;
  if (i < p.heads) p.rates[i] = -exact_exp(load_float(p.a_log.data, i, p.a_log.dtype));
  if (i < p.sequences) p.numbers[i] = i;
}

}  // namespace sennit::decoder::mamba
