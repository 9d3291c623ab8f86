// Probes of fp16, of tanh and log2, and of a thread's own asynchronous copies. Their values are in warp_level.rs.
#pragma once

#include "primitives/copy_arrival.cuh"
#include "probe.cuh"

namespace sennit {

// One function of two words for each thread.
SENNIT_KERNEL(1024, 1) probe_more_math(SENNIT_PARAMS(ProbeParams) p) {
  const uint32_t a = p.in[2 * threadIdx.x], b = p.in[2 * threadIdx.x + 1];
  const float x = bits_float(a);
  const uint32_t results[] = {float_bits(fast_tanh(x)), float_bits(fast_log2(x)), pack_fp16(x, bits_float(b)),
                              float_bits(low_fp16(a)), float_bits(high_fp16(a))};
  p.out[threadIdx.x] = results[p.args[0]];
}

// 1 + A B, from A (16 x 16) and the transpose of B (8 x 16).
SENNIT_KERNEL(32, 1) probe_mma_fp16(SENNIT_PARAMS(ProbeParams) p) {
  uint32_t a[4];
  read_a(a, p.in, 8, 0);
  const uint32_t* b = p.in + 128 + threadIdx.x / 4 * 8 + threadIdx.x % 4;
  float d[4] = {1, 1, 1, 1};
  mma_fp16(d, a, b[0], b[4]);
  write_d(p.out, d);
}

// Copies two groups of 256 words, with zeros for every third thread, and writes each backwards once it has landed.
// args[0] plants a fault: 1 skips the barrier, 2 the last wait, and 3 reads the second group with the first.
SENNIT_KERNEL(64, 1) probe_async_copy(SENNIT_PARAMS(ProbeParams) p) {
  const uint32_t* words = stage(p, 512).words;
  for (int group = 0; group < 2; ++group) {
    const int at = 256 * group + 4 * threadIdx.x;
    copy_async(shared_address(words + at), p.in + 512 + at, threadIdx.x % 3 != 0);
    copy_commit();
  }
  copy_wait<1>();
  if (p.args[0] != 1) sync_block();
  for (int i = threadIdx.x; i < 256; i += 64) p.out[i] = words[(p.args[0] == 3 ? 511 : 255) - i];
  if (p.args[0] == 2) return;
  copy_wait<0>();
  sync_block();
  for (int i = threadIdx.x; i < 256; i += 64) p.out[256 + i] = words[511 - i];
}

// One warp copies 128 words, and the other writes them backwards once the barrier says that they have landed.
SENNIT_KERNEL(64, 1) probe_copy_arrival(SENNIT_PARAMS(ProbeParams) p) {
  ProbeShared& s = stage(p, 128);
  if (threadIdx.x < 32) {
    copy_async(shared_address(s.words + 4 * threadIdx.x), p.in + 128 + 4 * threadIdx.x);
    mbarrier_arrive_after_copies(s.barriers[1]);
    copy_commit();
    copy_wait<0>();
    return;
  }
  mbarrier_wait(s.barriers[1], 0);
  for (int i = threadIdx.x - 32; i < 128; i += 32) p.out[i] = s.words[127 - i];
}

}  // namespace sennit
