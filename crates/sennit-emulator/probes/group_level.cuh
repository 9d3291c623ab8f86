// Probes of wgmma's other widths and of fp16, of election and of atomics. Their values are in group_level.rs.
#pragma once

#include "primitives/atomic.cuh"
#include "probe.cuh"

namespace sennit {

// One step. The input is shared memory as it lies (A at byte 0, and at 8192 B in panels of 16 rows), then A row-major.
// args: N, the format, whether A is in registers.
template <int N, Format F, bool InRegisters>
SENNIT_DEVICE void wide_product(const ProbeParams& p, uint32_t shared) {
  if (p.args[0] != N || p.args[1] != F || p.args[2] != InRegisters) return;
  const uint64_t b = descriptor(shared + 8192) - ((8192 - 2048) >> 4 << 16);
  float d[N / 2] = {};
  uint32_t a[4];
  read_a(a, p.in + 4096, 32, 0);
  pin(a);
  pin(d);
  wgmma_fence();
  if constexpr (InRegisters) {
    wgmma<N, kOuterMajor, 1, F>(d, a, b, true);
  } else {
    wgmma<N, kSumMajor, kOuterMajor, 1, F>(d, descriptor(shared), b, true);
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin(d);
  write_d(p.out, d);
}

template <int... N>
SENNIT_DEVICE void wide_products(const ProbeParams& p, uint32_t shared) {
  ((wide_product<N, kBf16, true>(p, shared), wide_product<N, kFp16, false>(p, shared)), ...);
}

SENNIT_KERNEL(128, 1) probe_wgmma_widths(SENNIT_PARAMS(ProbeParams) p) {
  wide_products<80, 192, 256>(p, shared_address(stage(p, 4096).words));
}

// One lane of each warp adds the same 8 floats to the output. It also takes a ticket from word 8, and marks that word
// of the last four.
SENNIT_KERNEL(128, 1) probe_atomics(SENNIT_PARAMS(ProbeParams) p) {
  ProbeShared& s = stage(p, 8);
  if (!elect_lane()) return;
  bulk_add(reinterpret_cast<float*>(p.out), shared_address(s.words), 32);
  store_commit();
  store_wait<0>();
  p.out[9 + atomic_add(reinterpret_cast<int*>(p.out + 8), 1) % 4] = 1;
}

// The input is two boxes of 256 words. One is stored, and once it has landed the other is added to it.
SENNIT_KERNEL(32, 1) probe_tma_add(SENNIT_PARAMS(ProbeParams) p) {
  const uint32_t shared = shared_address(stage(p, 512).words);
  if (threadIdx.x != 0) return;
  tma_store(p.out_map, 0, 0, 0, 0, shared);
  store_commit(), store_finish(), fence_async_global();
  tma_add(p.out_map, 0, 0, 0, 0, shared + 1024);
  store_commit(), store_wait<0>();
}

}  // namespace sennit
