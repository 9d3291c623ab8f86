// A correct kernel, in which args[0] plants one fault. It is never built for a GPU.
#include "probe.cuh"

using namespace sennit;

// In the order of `Fault` in tests/emulated/faults.rs.
enum Fault {
  kNone,
  kMissingBarrier,
  kUnorderedUpdates,
  kMissingLoadWait,
  kMissingProductWait,
  kMissingStoreWait,
  kMissingFence,
  kWrongSwizzleMode,
  kTooFewBytes,
  kTooManyBytes,
  kOperandReused,
  kRegistersReused,
  kAccumulatorWritten,
  kAccumulatorRead,
  kStorePastTheEnd,
  kStorePastShared,
  kLoadPastTheEnd,
  kMisalignedLoad,
  kUnwrittenShared,
  kLaneSkipsShuffle,
  kTooManyRegisters,
};

// Multiplies the first 16 columns of a 64 x 64 matrix by the transpose of its top left 16 x 16 corner.
SENNIT_KERNEL(128, 4) planted_fault(SENNIT_PARAMS(ProbeParams) p) {
  const int fault = p.args[0];
  const bool leader = threadIdx.x == 0;
  ProbeShared& s = stage(p, 0);
  uint32_t *matrix = s.words, *result = s.words + 2048;
  if (fault == kUnorderedUpdates) s.words[5000] += 1;
  if (fault == kTooManyRegisters) grow_registers<136>();

  if (leader) {
    mbarrier_arrive_expecting(s.barriers[0], fault == kTooFewBytes ? 4096 : fault == kTooManyBytes ? 8208 : 8192);
    tma_load(shared_address(matrix), p.in_map, 0, 0, 0, 0, s.barriers[0]);
  }
  if (fault != kMissingLoadWait) mbarrier_wait(s.barriers[0], 0);

  uint32_t a[4];
  float d[8];
  read_a(a, p.in, 32, 0);
  const uint64_t b = descriptor(shared_address(matrix)) ^ (fault == kWrongSwizzleMode ? uint64_t(3) << 62 : 0);
  wgmma_fence();
  wgmma<16, kSumMajor>(d, a, b, false);
  wgmma_commit();
  if (fault == kOperandReused && leader) matrix[0] = 0;
  if (fault == kRegistersReused) a[0] = ~a[0];
  if (fault == kAccumulatorWritten) d[0] = 0;
  const float early = d[0];
  if (fault != kMissingProductWait) wgmma_wait<0>();
  if (fault == kAccumulatorRead) d[0] = early;
  if (fault == kUnwrittenShared) d[0] = bits_float(s.words[5000]);
  if (fault != kLaneSkipsShuffle || threadIdx.x != 5) d[0] = shuffle_xor(d[0], 0);
  sync_warp();

  write_d(result, d);
  if (fault != kMissingFence) fence_async_proxy();
  if (fault != kMissingBarrier) sync_block();
  if (!leader) return;
  bulk_store(p.out, shared_address(result), 4096);
  store_commit();
  if (fault != kMissingStoreWait) store_wait<0>();

  if (fault == kStorePastTheEnd) p.out[1024] = 0;
  if (fault == kStorePastShared) *reinterpret_cast<uint32_t*>(&s + 1) = 0;
  if (fault == kLoadPastTheEnd) p.out[0] = reinterpret_cast<const Vector<uint32_t, 4>*>(p.in)[512].at[0];
  if (fault == kMisalignedLoad) p.out[0] = reinterpret_cast<const Vector<uint32_t, 4>*>(p.in + 2)->at[0];
}
