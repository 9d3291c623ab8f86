// The gradient kernel's shared memory, and the loads that fill it.
#pragma once

#include "delta_rule/hopper/gdn/records.cuh"

namespace sennit::delta_rule::hopper::gdn {

// What the warps find apart about one head. Vectors are placed by column_slot().
struct alignas(16) TokenSums {
  float arriving[2][kChunk];  // the decayed paths that end at a token, by warpgroup
  float leaving[8][kChunk];   // those that start at it and end inside the chunk, without its step, by warp
  float written[2][kChunk];   // <k, E Z^T>, by warpgroup
  float own[kChunk];          // the path from a token to its own output, without its step
  float through[8];           // <S, Z>, by warp
};

struct GradientShared {
  Tile q[2], k[2];  // they alternate between tasks, and dq and dk take their place
  Tile d_o, d_v;
  Tile state[2];
  Panel errors[2];
  Tile d_state[2];
  Panel squares[2];         // the gradients of q k^T and of k k^T
  ChunkFactors factors[2];  // they alternate between steps
  TokenSums sums;
  float along[2][2][kChunk];  // <q, dq> and <k, dk>, by warpgroup
  Mbarrier loaded;
};
static_assert(sizeof(GradientShared) <= kScanSharedBytes);

// One key head of one chunk. It takes a step for each of its value heads.
struct Task {
  int chunk, key_head;
  ChunkPlace place;

  SENNIT_DEVICE Task(const GdnGradientParams& p, int round) {
    const uint32_t index = blockIdx.x + round * gridDim.x;
    chunk = index / p.inputs.key_heads, key_head = index % p.inputs.key_heads;
    place = place_of(p.chunks, p.inputs, chunk);
  }

  SENNIT_DEVICE int head(const Recurrence& in, int member) const { return key_head * in.group + member; }
  SENNIT_DEVICE int64_t record(const Recurrence& in, int member) const {
    return int64_t(chunk) * in.value_heads + head(in, member);
  }
};

// The first warp calls it. The first member of a group brings q and k along.
SENNIT_DEVICE void load_step(GradientShared& shared, const GdnGradientParams& p, int round, int member, int step) {
  constexpr int kBytes = 2 * sizeof(Tile) + sizeof(ChunkHistory) + sizeof(StateImage) + sizeof(ChunkFactors);
  const Task task(p, round);
  store_wait<0>();
  if (task.place.tokens > 0 && elect_lane()) {
    const int64_t record = task.record(p.inputs, member);
    Place at{task.place.batch, task.place.begin, task.head(p.inputs, member)};
    Mbarrier& loaded = shared.loaded;
    mbarrier_arrive_expecting(loaded, kBytes + (member == 0 ? 2 * sizeof(Tile) : 0));
    load_tile(shared.d_o, p.d_o, at, loaded);
    load_tile(shared.d_v, p.dv, at, loaded);
    bulk_load(shared_address(shared.state), static_cast<const ChunkHistory*>(p.history) + record, sizeof(ChunkHistory),
              loaded);
    bulk_load(shared_address(shared.d_state), static_cast<const StateImage*>(p.d_states) + record, sizeof(StateImage),
              loaded);
    bulk_load(shared_address(&shared.factors[step % 2]), static_cast<const ChunkFactors*>(p.factors) + record,
              sizeof(ChunkFactors), loaded);
    if (member == 0) {
      at.head = task.key_head;
      load_tile(shared.q[round % 2], p.q, at, loaded);
      load_tile(shared.k[round % 2], p.k, at, loaded);
    }
  }
  sync_warp();
}

}  // namespace sennit::delta_rule::hopper::gdn
