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

// Bit i is for token `first` + i. A whole warp calls this.
SENNIT_DEVICE uint64_t boundaries(const ScanInputs& in, int batch, int first) {
  uint64_t bits = 0;
#pragma unroll 1
  for (int half = 0; half < kSide; half += 32) {
    bits |= uint64_t{ballot(is_boundary(in, batch, first + half + threadIdx.x % 32))} << half;
  }
  return bits;
}

SENNIT_DEVICE int lowest_bit(uint64_t bits) { return bits ? highest_bit(bits ^ (bits - 1)) : kSide; }

// For pieces that count from each sequence's start.
SENNIT_DEVICE void align(WindowCuts& cuts, const ScanInputs& in, int batch, int first) {
  uint64_t earlier = first == 0;
#pragma unroll 1
  for (int before = first - kSide; !earlier; before -= kSide) earlier = boundaries(in, batch, before);
  cuts.lead = min(highest_bit(earlier), lowest_bit(cuts.starts));
  if (first + cuts.lead >= in.tokens) {
    cuts = {0, 0, cuts.lead, cuts.lead - kSide};
    return;
  }
  const int last = highest_bit(cuts.starts | uint64_t{1} << cuts.lead);
  cuts.overhang = min(last, lowest_bit(boundaries(in, batch, first + kSide)));
}

SENNIT_KERNEL(kCutThreads, 1) ssd_portable_cuts(SENNIT_PARAMS(ScanInputs) in) {
  const int window = blockIdx.x * (kCutThreads / 32) + threadIdx.x / 32;
  if (window >= in.batch * in.windows) return;
  const int batch = window / in.windows, first = window % in.windows * kSide;
  const uint64_t starts = boundaries(in, batch, first);
  WindowCuts cuts = {starts, starts >> 1 | uint64_t{is_boundary(in, batch, first + kSide)} << 63, 0, 0};
  if (in.aligned) align(cuts, in, batch, first);
  if (threadIdx.x % 32 == 0) in.cuts[window] = cuts;
}

}  // namespace sennit::ssd::portable
