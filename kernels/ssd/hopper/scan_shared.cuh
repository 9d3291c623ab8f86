// What the warps of a scan share: their place in the batch, and a ring of stages that each hold one chunk.
#pragma once

#include "primitives/barrier.cuh"
#include "ssd/hopper/params.cuh"
#include "tiles/product.cuh"
#include "tiles/transfer.cuh"

namespace sennit::ssd::hopper {

// A block walks one slab through one piece of a row. Turns count a row's chunks in the direction of the scan.
struct Walk {
  int row, piece, slab, head;
  int first_channel;
  int row_turns, first_turn, turns;

  // A summary is made of every piece but the last.
  SENNIT_DEVICE Walk(const SsdScanParams& p, bool summary) {
    const int slabs = p.sizes.heads * p.sizes.slabs, pieces = p.pieces - summary;
    slab = blockIdx.x % slabs, piece = blockIdx.x / slabs % pieces, row = blockIdx.x / slabs / pieces;
    head = slab / p.sizes.slabs, first_channel = slab % p.sizes.slabs * kWidth;
    row_turns = p.table.counts ? shuffle(p.table.counts[row], 0) : (p.sizes.tokens + kChunk - 1) / kChunk;
    const int each = row_turns / p.pieces, longer = row_turns % p.pieces;
    first_turn = piece * each + min(piece, longer), turns = each + (piece < longer);
  }

  // The index of this slab among those of [batch, count, all slabs].
  SENNIT_DEVICE int64_t place(const Sizes& sizes, int count, int index) const {
    return (int64_t(row) * count + index) * (sizes.heads * sizes.slabs) + slab;
  }
};

// What the state's warps do besides the arithmetic.
struct alignas(16) Orders {
  int source;   // of the entering state
  int window;   // whose checkpoint that state is, or -1
  int span;     // that the leaving state ends, or -1
  float decay;  // over the whole chunk
};

// With r for a token that reads and s for one that writes,
//   M_rs = (reader_r . writer_s) 2^(level_r - level_s) row_scale_r column_scale_s
//   out = read * (reader S^T) + M x + D x      S <- decay S + (write * x)^T writer
// The vectors are in the order of column_slot().
template <int Slices>
struct ScanStage {
  Panel x;  // and then out
  Panel writer[Slices], reader[Slices];
  Panel scores;
};

struct alignas(16) ScanFactors {
  float level[kChunk], row_scale[kChunk], column_scale[kChunk], read[kChunk], write[kChunk];
  Orders orders;
};

template <int Slices>
struct ScanShared {
  static constexpr int kStages = Slices == 4 ? 2 : 4;

  ScanStage<Slices> stages[kStages];
  Panel checkpoint[Slices];
  ScanFactors factors[kStages];
  Mbarrier loaded[kStages];  // the tiles have arrived
  Mbarrier ready[kStages];   // the factors are written, and the rows past the chunk's end are zeros
  Mbarrier scored[kStages];  // M is written
  Mbarrier done[kStages];    // out is written, and nothing else is needed any more
};

template <class Shared>
SENNIT_DEVICE void wait_for_stage(Shared& shared, uint32_t turn) {
  mbarrier_wait(shared.ready[turn % Shared::kStages], turn / Shared::kStages % 2);
  mbarrier_wait(shared.loaded[turn % Shared::kStages], turn / Shared::kStages % 2);
}

}  // namespace sennit::ssd::hopper
