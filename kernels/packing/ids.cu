// Judges a layer's offsets, narrows them to int32, and finds each token's sequence by bisection. After a fault the
// results are those of a batch that is all padding, so that no later operation reports it again.
#include "faults/checks.cuh"
#include "packing/params.cuh"

namespace sennit::packing {

SENNIT_KERNEL(kPackingThreads, 1) packing_ids(SENNIT_PARAMS(PackingParams) p) {
  const int first = blockIdx.x * kPackingThreads + threadIdx.x, step = gridDim.x * kPackingThreads;
  bool valid = check_offsets(p.faults, p.given, p.sequences, p.tokens, blockIdx.x == 0);
  const auto offset = [&](int i) { return valid ? static_cast<int>(load_index(p.given.data, i, p.given.dtype)) : 0; };
  if (valid && p.rows > 1 && offset(p.sequences) < p.tokens) {
    if (first == 0) report(p.faults, {kFaultShort, p.sequences, offset(p.sequences), p.rows, p.tokens});
    valid = false;
  }
  if (first == 0) *p.verdict = valid ? -0.0f : kNaN;
  for (int i = first; i <= p.sequences; i += step) p.offsets[i] = offset(i);
  for (int token = first; token < p.tokens; token += step) {
    int id = 0;
    for (int after = p.sequences + 1; after - id > 1;) {
      const int middle = (id + after) / 2;
      (offset(middle) <= token ? id : after) = middle;
    }
    p.ids[token] = id < p.sequences ? id : -1;
  }
}

}  // namespace sennit::packing
