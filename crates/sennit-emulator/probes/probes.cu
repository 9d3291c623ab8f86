// Small kernels that show what each primitive does, on a GPU and in the emulator alike.
#include "group_level.cuh"
#include "probe.cuh"
#include "warp_level.cuh"

using namespace sennit;

// One function of three words for each thread.
SENNIT_KERNEL(1024, 1) probe_math(SENNIT_PARAMS(ProbeParams) p) {
  const uint32_t a = p.in[3 * threadIdx.x], b = p.in[3 * threadIdx.x + 1], c = p.in[3 * threadIdx.x + 2];
  const float x = bits_float(a);
  const uint32_t results[] = {
      float_bits(fast_exp2(x)),     float_bits(fast_reciprocal(x)),
      float_bits(fast_rsqrt(x)),    permute_bytes(a, b, c),
      pack_bf16(x, bits_float(b)),  fma_bf16(a, b, c),
      multiply_bf16(a, b),          float_to_fp16(x),
      float_bits(fp16_to_float(a)), float_bits(low_bf16(a)),
      float_bits(high_bf16(a)),
  };
  p.out[threadIdx.x] = results[p.args[0]];
}

SENNIT_KERNEL(64, 1) probe_shuffles(SENNIT_PARAMS(ProbeParams) p) {
  const uint32_t x = p.in[threadIdx.x];
  const uint64_t wide = shuffle_xor(uint64_t(~x) << 32 | x, 17);
  uint32_t* out = p.out + 6 * threadIdx.x;
  out[0] = shuffle(x, x % 64);
  out[1] = float_bits(shuffle_xor(bits_float(x), 5));
  out[2] = shuffle_up(x, 3);
  out[3] = sennit::ballot(x & 1);
  out[4] = wide;
  out[5] = wide >> 32;
}

// Writes through one view of shared memory and reads through the other, by the indices that the compiler cannot follow.
SENNIT_KERNEL(64, 1) probe_places(SENNIT_PARAMS(ProbeParams) p) {
  fixed_shared_memory<ProbeShared>().words[thread_index()] = p.in[threadIdx.x];
  sync_block();
  p.out[threadIdx.x] = shared_memory<ProbeShared>().words[afresh(63 - threadIdx.x)];
}

// Hands words from warp to warp: 0 to 1 at a named barrier, then 1 to 2 after warps 0 and 3 have exited.
SENNIT_KERNEL(128, 1) probe_barriers(SENNIT_PARAMS(ProbeParams) p) {
  uint32_t* words = shared_memory<ProbeShared>().words;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  if (warp == 0) {
    words[lane] = p.in[lane];
    arrive_named(15, 64);
  } else if (warp == 1) {
    sync_named(15, 64);
    words[32 + lane] = words[31 - lane];
    sync_warp();
    words[64 + lane] = words[32 + (lane ^ 1)];
    sync_block();
  } else if (warp == 2) {
    sync_block();
    p.out[lane] = words[64 + lane];
  }
}

// Lane l names the 16 bytes at row 7 l % 32.
SENNIT_KERNEL(32, 1) probe_matrices(SENNIT_PARAMS(ProbeParams) p) {
  ProbeShared& s = stage(p, 128);
  const uint32_t row = shared_address(s.words) + 7 * threadIdx.x % 32 * 16;
  uint32_t m[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) m[i] = p.in[32 * i + threadIdx.x];
  if (p.args[0] == 0) load_matrices(m, row);
  if (p.args[0] == 1) load_matrices_transposed(m, row);
  if (p.args[0] == 2) store_matrices(row, m);
  if (p.args[0] == 3) store_matrices_transposed(row, m);
  sync_warp();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int at = 32 * i + threadIdx.x;
    p.out[at] = p.args[0] < 2 ? m[i] : p.args[0] < 4 ? s.words[at] : transpose_matrix(m[i]);
  }
}

// 1 + A B, from A (16 x 16) and the transpose of B (8 x 16).
SENNIT_KERNEL(32, 1) probe_mma(SENNIT_PARAMS(ProbeParams) p) {
  uint32_t a[4];
  read_a(a, p.in, 8, 0);
  const uint32_t* b = p.in + 128 + threadIdx.x / 4 * 8 + threadIdx.x % 4;
  float d[4] = {1, 1, 1, 1};
  mma(d, a, b[0], b[4]);
  write_d(p.out, d);
}

// args: the box's corner, its bytes, and its offset in shared memory. The output is shared memory as it lies.
SENNIT_KERNEL(64, 1) probe_tma_load(SENNIT_PARAMS(ProbeParams) p) {
  ProbeShared& s = stage(p, 0);
  const int* at = p.args;
  if (threadIdx.x == 0) {
    tma_prefetch(p.in_map, at[0], at[1], at[2], at[3]);
    mbarrier_arrive_expecting(s.barriers[0], at[4]);
    tma_load(shared_address(s.words) + at[5], p.in_map, at[0], at[1], at[2], at[3], s.barriers[0]);
  }
  mbarrier_wait(s.barriers[0], 0);
  for (int i = threadIdx.x; i < at[4] / 4; i += 64) p.out[i] = s.words[at[5] / 4 + i];
}

// The same args. The input is shared memory as it lies.
SENNIT_KERNEL(64, 1) probe_tma_store(SENNIT_PARAMS(ProbeParams) p) {
  const int* at = p.args;
  ProbeShared& s = stage(p, (at[4] + at[5]) / 4);
  if (threadIdx.x != 0) return;
  tma_store(p.out_map, at[0], at[1], at[2], at[3], shared_address(s.words) + at[5]);
  store_commit();
  store_wait<0>();
}

// Five rounds of 32 words. One thread loads them into a single buffer; a warp adds the round to them and stores them
// from two buffers in turn.
SENNIT_KERNEL(64, 1) probe_pipeline(SENNIT_PARAMS(ProbeParams) p) {
  ProbeShared& s = stage(p, 0);
  Mbarrier &full = s.barriers[0], &empty = s.barriers[1];
  for (int round = 0; round < 5; ++round) {
    if (threadIdx.x == 32) {
      bulk_prefetch(p.in + 32 * round, 128);
      mbarrier_wait(empty, round % 2 ^ 1);
      mbarrier_arrive_expecting(full, 128);
      bulk_load(shared_address(s.words), p.in + 32 * round, 48, full);
      bulk_load(shared_address(s.words + 12), p.in + 32 * round + 12, 80, full);
    } else if (threadIdx.x < 32) {
      uint32_t* result = s.words + 32 + round % 2 * 32;
      mbarrier_wait(full, round % 2);
      result[threadIdx.x] = s.words[threadIdx.x] + round;
      fence_async_proxy();
      mbarrier_arrive(empty);
      sync_warp();
      if (threadIdx.x == 0) {
        bulk_store(p.out + 32 * round, shared_address(result), 128);
        store_commit();
        round < 4 ? store_wait<1>() : store_wait<0>();
      }
      sync_warp();
    }
  }
}

// The input is shared memory as it lies (A at byte 0, B at 8192), then A row-major. Of four steps the first overwrites,
// and the last, in a group of its own, subtracts. args: N, A's form (2 for registers), B's major, B's offset in bytes.
template <int N, int A, Major B>
SENNIT_DEVICE void product(const ProbeParams& p, uint32_t shared) {
  if (p.args[0] != N || p.args[1] != A || p.args[2] != B) return;
  float d[N / 2];
  uint32_t a[4][4];
#pragma unroll
  for (int i = 0; i < N / 2; ++i) d[i] = 1000;
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    read_a(a[k], p.in + 6144, 32, k);
    pin(a[k]);
  }
  pin(d);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const uint64_t b = descriptor(shared + 8192 + p.args[3] + k * (B == kSumMajor ? 32 : 2048));
    if constexpr (A == 2) {
      k < 3 ? wgmma<N, B>(d, a[k], b, k > 0) : wgmma<N, B, -1>(d, a[k], b, true);
    } else {
      const uint64_t from = descriptor(shared + k * (A == kSumMajor ? 32 : 2048));
      k < 3 ? wgmma<N, Major(A), B>(d, from, b, k > 0) : wgmma<N, Major(A), B, -1>(d, from, b, true);
    }
    if (k >= 2) wgmma_commit();
  }
  wgmma_wait<0>();
  pin(d);
  write_d(p.out, d);
}

template <int... N>
SENNIT_DEVICE void products(const ProbeParams& p, uint32_t shared) {
  ((product<N, 0, kSumMajor>(p, shared), product<N, 1, kSumMajor>(p, shared), product<N, 2, kSumMajor>(p, shared)),
   ...);
  ((product<N, 0, kOuterMajor>(p, shared), product<N, 1, kOuterMajor>(p, shared),
    product<N, 2, kOuterMajor>(p, shared)),
   ...);
}

SENNIT_KERNEL(128, 1) probe_wgmma(SENNIT_PARAMS(ProbeParams) p) {
  products<64, 128>(p, shared_address(stage(p, 6144).words));
}

// The first warpgroup gives its registers to the others. Each of those has two products in flight, of one step each,
// and writes the first before it waits for the second.
SENNIT_KERNEL(384, 1) probe_warpgroups(SENNIT_PARAMS(ProbeParams) p) {
  const uint32_t shared = shared_address(stage(p, 6144).words);
  const int group = shuffle(int(threadIdx.x / 128), 0);
  if (group == 0) return shrink_registers<24>();
  grow_registers<240>();
  const uint32_t a = shared + 64 * (group - 1);
  float first[32], second[32];
  wgmma_fence();
  wgmma<64, kSumMajor, kSumMajor>(first, descriptor(a), descriptor(a + 8192), false);
  wgmma_commit();
  wgmma<64, kSumMajor, kSumMajor>(second, descriptor(a + 32), descriptor(a + 8192 + 32), false);
  wgmma_commit();
  wgmma_wait<1>();
  pin(first);
  write_d(p.out + 8192 * (group - 1), first);
  wgmma_wait<0>();
  pin(second);
  write_d(p.out + 8192 * (group - 1) + 4096, second);
}
