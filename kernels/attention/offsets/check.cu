// The check as one block, which runs after a pass that has no table of tiles. That pass clamps the offsets.
#include "attention/offsets/check.cuh"

namespace sennit::attention::offsets {

SENNIT_KERNEL(kCheckThreads, 1) attention_check_offsets(SENNIT_PARAMS(OffsetCheck) p) {
  bool bad = false;
#pragma unroll 4
  for (int i = threadIdx.x; i <= p.sequences; i += kCheckThreads) bad |= is_bad(p, i);
  if (any_in_block(bad)) refuse(p);
}

}  // namespace sennit::attention::offsets
