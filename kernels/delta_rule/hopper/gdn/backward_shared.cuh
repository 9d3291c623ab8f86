// The backward's shared memory. Of the matrices, only q and k have room for two chunks.
#pragma once

#include "delta_rule/hopper/gdn/scan_shared.cuh"

namespace sennit::delta_rule::hopper::gdn {

constexpr int kWorkersBarrier = 4;

// The two matrices of scores.
enum Square { kOfQueries, kOfKeys };

// What the warps find apart about the paths through a chunk. Vectors are placed by column_slot().
struct alignas(16) PathSums {
  float entering[2][kChunk];     // the decayed paths from the entering state to a token, by half of the channels
  float written[2][kChunk];      // <k, E Z^T>, likewise
  float arriving[2][4][kChunk];  // the paths from an earlier token of the chunk, by square and by that token's block
  float leaving[2][kChunk];      // those to a later one, without the token's step, by square
  float own[kChunk];             // the path from a token to its own output, without its step
  float through[kChunk];         // parts of <S, Z>
};

struct BackwardBarriers : Barriers {
  Mbarrier room;          // the workers have read the earlier turn's gradients of the squares
  Mbarrier history;       // S and E have come
  Mbarrier solved;        // Z and dV are written, and P and T are free
  Mbarrier d_squares[2];  // a square's gradient and its paths are written
  Mbarrier multiplied;    // dO, dV, S and E have been read

  SENNIT_DEVICE void init() {
    Barriers::init();
    mbarrier_init(room, 8), mbarrier_init(history, 1), mbarrier_init(solved, 8);
    for (Mbarrier& barrier : d_squares) mbarrier_init(barrier, 4);
    mbarrier_init(multiplied, 12);
  }
};

template <>
struct Shared<kBackward> {
  Keys keys[2];  // and then dq and dk
  Tile x[1];     // dO
  Tile d_v;
  Tile state[2];    // S as [V, K], 64 values in each
  Panel errors[2];  // E^T, likewise
  Tile d_state[2];  // Z, likewise
  Squares squares[1];
  Panel d_squares[2];  // the gradients of q k^T and k k^T, transposed
  ChunkFactors factors[2];
  PathSums sums[2];
  float along[2][2][kChunk];  // <q, dq> and <k, dk>, by half of the channels
  BackwardBarriers barriers[2];
  Walk walk;
  int key_head;
  uint32_t turns;
  int number;  // the block's, in the order in which blocks start
};
static_assert(sizeof(Shared<kBackward>) <= kScanSharedBytes);

using BackwardTurn = Turn<kBackward>;

}  // namespace sennit::delta_rule::hopper::gdn
