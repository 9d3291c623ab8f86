// Ends a chunked pass over a packed batch, on either route. The kernels before it only clamp the offsets, to stay in
// bounds. This one judges them: it gives zeros to the rows that no sequence has, or else NaN to all of every result.
#include "delta_rule/packed/params.cuh"
#include "faults/checks.cuh"

namespace sennit::delta_rule {

// Twice or four times in a row, it is NaN in fp32 or fp64 too.
constexpr uint16_t kShortNaN = 0x7fff;

// Of valid offsets. Each warp counts for itself.
SENNIT_DEVICE int count_chunks(const CloseParams& p) {
  const auto offset = [&](int i) { return static_cast<int>(load_index(p.offsets.data, i, p.offsets.dtype)); };
  int chunks = 0;
  for (int i = threadIdx.x % 32; i < p.sequences; i += 32)
    chunks += (offset(i + 1) - offset(i) + kStateChunk - 1) / kStateChunk;
  for (int mask = 1; mask < 32; mask *= 2) chunks += shuffle_xor(chunks, mask);
  return chunks;
}

SENNIT_KERNEL(kCloseThreads, 1) delta_rule_close_packed(SENNIT_PARAMS(CloseParams) p) {
  const int64_t tokens = load_index(p.offsets.data, p.sequences, p.offsets.dtype);
  bool valid = check_offsets(p.faults, p.offsets, p.sequences, p.tokens, blockIdx.x == 0);
  int chunks = 0;
  if (valid && p.most_chunks >= 0) {
    chunks = count_chunks(p);
    valid = p.fewest_chunks <= chunks && chunks <= p.most_chunks;
    if (!valid && blockIdx.x == 0 && threadIdx.x == 0)
      report(p.faults, {kFaultChunks, 0, chunks, p.fewest_chunks, p.most_chunks});
  }
  if (valid && tokens == p.tokens && chunks >= p.most_chunks) return;
#pragma unroll 1
  for (int r = 0; r < p.count; ++r) {
    const ClosedResult& result = p.results[r];
    if (valid && result.rows == kAllRowsUsed) continue;
    const int64_t kept = !valid ? 0 : result.row_length * (result.rows == kRowForToken ? tokens : chunks);
    for (int64_t i = kept + blockIdx.x * kCloseThreads + threadIdx.x; i < result.length; i += gridDim.x * kCloseThreads)
      result.data[i] = valid ? 0 : kShortNaN;
  }
}

}  // namespace sennit::delta_rule
