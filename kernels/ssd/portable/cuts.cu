// Marks where sequences start and end, from the ids of tokens or of spans. A warp takes a window.
#include "ssd/portable/pieces.cuh"

namespace sennit::ssd::portable {

// Whether a sequence ends just before a token, or starts at it. The tokens outside all spans belong to none.
SENNIT_DEVICE bool is_boundary(const ScanInputs& in, int batch, int token) {
  if (token == 0 || token >= in.tokens) return token <= in.tokens;
  if (in.seq_idx.data) {
    const int row = batch * in.tokens + token;
    return load_index(in.seq_idx.data, row - 1, in.seq_idx.dtype) != load_index(in.seq_idx.data, row, in.seq_idx.dtype);
  }
  const int before = span_at(in, token - 1), span = span_at(in, token);
  return before != span && (before < 0 || span == in.spans || id_changes(in, before, span));
}

SENNIT_KERNEL(kCutThreads, 1) ssd_portable_cuts(SENNIT_PARAMS(ScanInputs) in) {
  const int window = blockIdx.x * (kCutThreads / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (window >= in.batch * in.windows) return;
  const int batch = window / in.windows, first = window % in.windows * kSide;
  uint64_t starts = 0;
#pragma unroll 1
  for (int half = 0; half < kSide; half += 32) {
    starts |= uint64_t{ballot(is_boundary(in, batch, first + half + lane))} << half;
  }
  if (lane == 0) in.cuts[window] = {starts, starts >> 1 | uint64_t{is_boundary(in, batch, first + kSide)} << 63};
}

}  // namespace sennit::ssd::portable
