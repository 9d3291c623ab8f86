// The gate z, which stays outside the scans: Mamba-2 models apply it in their norm instead.
#include "ssd/hopper/params.cuh"
#include "tiles/activations.cuh"
#include "tiles/runs.cuh"

namespace sennit::ssd::hopper {

SENNIT_DEVICE void load_eight(float (&x)[8], const void* data, int64_t index) {
  Run<8> run;
  run.fetch(data, index, kBFloat16);
  run.unpack(x, kBFloat16);
}

// One block for each token.
SENNIT_KERNEL(kHelperThreads, 1) ssd_hopper_gate(SENNIT_PARAMS(SsdGateParams) p) {
  const Sizes& sizes = p.sizes;
  const int row = blockIdx.x / sizes.tokens, token = blockIdx.x % sizes.tokens,
            channels = sizes.heads * sizes.head_size;
  if (p.offsets && (token < p.offsets[0] || token >= p.offsets[p.spans])) return;
  for (int at = 8 * threadIdx.x; at < channels; at += 8 * kHelperThreads) {
    const int head = at / sizes.head_size, channel = at % sizes.head_size;
    const int64_t dense = int64_t(blockIdx.x) * channels + at;
    float y[8], z[8], d_out[8] = {}, out[8], dz[8];
    load_eight(y, p.y, dense);
    load_eight(z, p.z.data, row_index(p.z, row, token, head) + channel);
    if (p.dz) load_eight(d_out, p.d_out.data, row_index(p.d_out, row, token, head) + channel);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Activation gate = silu(z[i]);
      out[i] = (p.dz ? d_out[i] : y[i]) * gate.value;
      dz[i] = d_out[i] * y[i] * gate.slope;
    }
    store_run(p.out, dense, kBFloat16, out);
    if (p.dz) store_run(p.dz, dense, kBFloat16, dz);
  }
}

}  // namespace sennit::ssd::hopper
