// Turns the offsets of a packed batch into the table of where each sequence's tokens and chunks start. One warp does
// it. The table never decreases and stays within the tokens, whatever the offsets hold, so the other kernels trust it.
#include "delta_rule/portable/sequences.cuh"
#include "primitives/warp.cuh"
#include "tiles/elements.cuh"

using namespace sennit;
using namespace sennit::delta_rule;

SENNIT_KERNEL(32, 1) portable_table(SENNIT_PARAMS(PortableTableParams) p) {
  const int lane = threadIdx.x;
  PortableStart carried = {load_offset(p.offsets.data, 0, p.offsets.dtype, p.tokens), 0};
  for (int first = 0; first <= p.sequences; first += 32) {
    const int entry = first + lane;
    int token = max(carried.token, load_offset(p.offsets.data, min(entry, p.sequences), p.offsets.dtype, p.tokens));
    for (int distance = 1; distance < 32; distance *= 2) token = max(token, shuffle_up(token, distance));

    const int previous = shuffle_up(token, 1);
    const int length = token - (lane == 0 ? carried.token : previous);
    int chunk = length <= p.brief_tokens ? 0 : portable::count_chunks(length);
    for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = shuffle_up(chunk, distance);
      if (lane >= distance) chunk += earlier;
    }
    chunk += carried.chunk;

    if (entry <= p.sequences) p.table[entry] = {token, chunk};
    carried = {shuffle(token, 31), shuffle(chunk, 31)};
  }
}
