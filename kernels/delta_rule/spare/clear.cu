// A packed batch's tape has room for the most chunks that its offsets could make. This zeroes the room that they do not
// take, and that after their table, so that every byte of a tape follows from the inputs.
#include "delta_rule/spare/params.cuh"

namespace sennit::delta_rule {

SENNIT_KERNEL(kSpareThreads, 1) delta_rule_clear_spare(SENNIT_PARAMS(SpareParams) p) {
  using Piece = Vector<uint32_t, 4>;
  const int64_t thread = int64_t(blockIdx.x) * kSpareThreads + threadIdx.x, threads = gridDim.x * kSpareThreads;
  if (p.sequences + 1 + thread < p.table_room) p.table[p.sequences + 1 + thread] = {};
  const int chunks = p.table[p.sequences].chunk;
#pragma unroll
  for (int array = 0; array < 2; ++array) {
    const ChunkRows& rows = p.rows[array];
    for (int64_t i = chunks * rows.row_bytes / 16 + thread; i < rows.bytes / 16; i += threads)
      reinterpret_cast<Piece*>(rows.data)[i] = {};
  }
}

}  // namespace sennit::delta_rule
