// What the warps of a scan share: a ring of stages that each hold one chunk, and the states that enter two of them.
#pragma once

#include "primitives/barrier.cuh"
#include "ssd/hopper/scan_legs.cuh"
#include "tiles/product.cuh"
#include "tiles/transfer.cuh"

namespace sennit::ssd::hopper {

// What the state's warps do besides the arithmetic.
struct alignas(16) Orders {
  int source;   // of the entering state
  int window;   // whose checkpoint that state is, or -1
  int span;     // that the leaving state ends, or -1
  float decay;  // over the whole chunk
};

template <int Slices>
struct ScanStage {
  Panel x;
  Panel writer[Slices];
  Panel reader[Slices];  // and then out, in the first
};

// With r for a token that reads and s for one that writes,
//   M_rs = (reader_r . writer_s) 2^(level_r - level_s) step_s, or step_r in a reverse scan
//   out = read * (reader S^T) + M x + skip x      S <- decay S + (write * x)^T writer
// The vectors are in the order of column_slot(). skip has a value for each channel, and the others for each token.
struct alignas(16) ScanFactors {
  float level[kChunk], step[kChunk], read[kChunk], write[kChunk], skip[kWidth];
  Orders orders;
  Leg leg;  // its task in every turn, and the rest in its first
};

// A block's turns take the stages in turn, and so they do the two places for a state.
template <int Slices>
struct ScanShared {
  static constexpr int kStages = Slices == 4 ? 2 : 4;

  ScanStage<Slices> stages[kStages];
  Panel states[2][Slices];
  ScanFactors factors[kStages];
  uint32_t leg_numbers[2];
  Mbarrier loaded[kStages];  // the tiles have arrived
  Mbarrier ready[kStages];   // the factors are written, and the rows past the chunk's end are zeros
  Mbarrier done[kStages];    // out is written, and nothing else is needed any more
  Mbarrier offered[2];       // a state is written
  Mbarrier taken[2];         // and has been read
};

template <class Shared>
SENNIT_DEVICE void wait_for_stage(Shared& shared, uint32_t turn) {
  mbarrier_wait(shared.ready[turn % Shared::kStages], turn / Shared::kStages % 2);
  mbarrier_wait(shared.loaded[turn % Shared::kStages], turn / Shared::kStages % 2);
}

}  // namespace sennit::ssd::hopper
