// The two ways to tell a scan of a row's sequences: an id for each token, and offsets. Routes read only ids.
#include "ssd/spans/spoil.cuh"

namespace sennit::ssd {

SENNIT_DEVICE int64_t entry(const DenseArray& array, int64_t index) {
  return load_index(array.data, index, array.dtype);
}

// The last offset that is not past a token. It is some offset's index even if they are out of order.
SENNIT_DEVICE int sequence_at(const SequenceParams& p, int token) {
  int low = 0, high = p.sequences;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (entry(p.offsets, middle) <= token) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

// A thread for each token.
SENNIT_KERNEL(kSpanThreads, 1) ssd_sequence_ids(SENNIT_PARAMS(SequenceParams) p) {
  const int token = blockIdx.x * kSpanThreads + threadIdx.x;
  if (token < p.tokens) p.new_ids[token] = sequence_at(p, token);
}

// Calls found(fault) where, in this thread's share, valid offsets and the ids disagree or padding meets a state.
template <class Found>
SENNIT_DEVICE void check_ids(const SequenceParams& p, Found found) {
  const int thread = blockIdx.x * kSpanThreads + threadIdx.x, threads = gridDim.x * kSpanThreads;
  const auto changes = [&](int64_t token) { return entry(p.ids, token) != entry(p.ids, token - 1); };
  if (p.offsets.data) {
    const int end = entry(p.offsets, p.sequences);
#pragma unroll 1
    for (int token = thread + 1; token < end; token += threads) {
      if (changes(token) && entry(p.offsets, sequence_at(p, token)) != token) found({kFaultStrayChange, token});
    }
#pragma unroll 1
    for (int i = thread; i < p.sequences; i += threads) {
      const int64_t token = entry(p.offsets, i);
      if (token > 0 && token < end && !changes(token)) found({kFaultMissingChange, i, token});
    }
  }
#pragma unroll 1
  for (int row = thread; row < p.batch && p.tokens > 0; row += threads) {
    const int64_t first = entry(p.ids, row * p.tokens), last = entry(p.ids, (row + 1) * p.tokens - 1);
    if (p.has_initial_states && first < 0) found({kFaultPaddedStart, row, first});
    if (p.has_final_states && last < 0) found({kFaultPaddedEnd, row, last, 0, p.tokens - 1});
  }
}

// Follows a scan, which any ids keep in bounds. Every block checks the offsets, and its share of the ids.
SENNIT_KERNEL(kSpanThreads, 1) ssd_sequence_check(SENNIT_PARAMS(SequenceParams) p) {
  const auto spoil_all = [&](int part, int parts) {
    for (const Halves& result : p.results) spoil(result.data, result.count, part, parts);
  };
  if (p.offsets.data && !check_offsets(p.faults, p.offsets, p.sequences, p.tokens, blockIdx.x == 0)) {
    return spoil_all(blockIdx.x, gridDim.x);
  }
  if (!p.ids.data) {
    const int64_t end = entry(p.offsets, p.sequences);
    if (end == p.tokens) return;
    if (blockIdx.x == 0 && threadIdx.x == 0) report(p.faults, {kFaultTail, p.sequences, end, 0, p.tokens});
    return spoil_all(blockIdx.x, gridDim.x);
  }
  Fault own{-1};
  check_ids(p, [&](const Fault& fault) { own = own.kind < 0 ? fault : own; });
  if (!any_in_block(own.kind >= 0)) return;
  if (own.kind >= 0) report(p.faults, own);
  spoil_all(0, 1);
}

}  // namespace sennit::ssd
