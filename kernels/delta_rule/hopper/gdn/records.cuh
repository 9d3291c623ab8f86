// What the kernels know about a chunk of one value head. Matrices are images of shared memory, swizzle included.
// Vectors have a number for each token, placed by column_slot(), and are finite past a sequence's end.
#pragma once

#include "delta_rule/hopper/chunk.cuh"
#include "delta_rule/hopper/gdn/params.cuh"
#include "primitives/barrier.cuh"
#include "tiles/product.cuh"

namespace sennit::delta_rule::hopper::gdn {

struct alignas(16) ChunkFactors {
  // q and k stay as the caller gave them. These turn their rows into those of Qs, Ks and Ws.
  float q_read[kChunk], k_read[kChunk], write[kChunk];
  float level[kChunk];                   // G
  float q_norm[kChunk], k_norm[kChunk];  // 1 / |x|, or 1 without the fused norm
  float step[kChunk];                    // b / |k|
  float beta_slope[kChunk], gate_slope[kChunk], a_log_slope[kChunk];
  float decay;      // across the chunk
  float zeros[31];  // to the end of the record
};

// The tape's record.
struct alignas(128) ChunkHistory {
  PanelImage state[2][2];  // that enters the chunk, as [V, K]: two halves of the values, each of two halves of the keys
  PanelImage errors[2];    // E^T
  ChunkFactors factors;
};
static_assert(sizeof(ChunkHistory) == kHistoryBytes);

}  // namespace sennit::delta_rule::hopper::gdn
