// What the GPU routes of the experts share. A pair is a token and one of its experts. Sorted by expert, the pairs are
// the rows of every product.
#pragma once

#include "faults/params.cuh"

namespace sennit::experts {

constexpr int kFaultExpert = kOwnFaults;

// An expert's rows start at a multiple of this, and are padded to one with rows of zeros. So a warp's rows, and those
// that one matrix instruction sums over, never belong to two experts.
constexpr int kRowUnit = 16;
// The rows of a tile of any product's result.
constexpr int kTileRows = 128;

// The places of pairs without a row.
constexpr int kNoPlace = -1;
constexpr int kFaultyPlace = -2;

struct Schedule {
  int32_t* starts;       // [experts + 1]: each expert's first row
  int32_t* tile_starts;  // [experts + 1]: the same in tiles, where each expert begins a new one
  int32_t* tokens;       // for each row, or -1 in the padding
  float* scales;         // for each row its routing weight, or 0 in the padding
  int32_t* places;       // for each pair its row
  int32_t experts;
};

constexpr int kSortThreads = 256;
constexpr int kSortPiece = 512;
// One for each product of a pass.
constexpr int kTicketCounters = 4;

struct SortParams {
  Schedule schedule;
  DenseArray index;
  DenseArray weights;
  int32_t* counts;   // [blocks, experts]
  int32_t* tickets;  // kTicketCounters, which become 0
  FaultSite faults;
  int32_t pairs;
  int32_t top_k;
  int32_t share;  // the pairs of a block, in whole pieces
};

// The forms of a product, for each expert. a is [rows, a_width], and all matrices are dense.
constexpr int kByTransposed = 0;  // out [rows, out_width] = a b^T, where b is [experts, out_width, a_width]
constexpr int kByPlain = 1;       // out [rows, out_width] = a b, where b is [experts, a_width, out_width]
constexpr int kOverRows = 2;      // out [experts, a_width, out_width] = a^T b, where b is [rows, out_width]

// Which factor has a row for each token, and is read through the schedule.
constexpr int kGatherNone = 0;
constexpr int kGatherA = 1;
constexpr int kGatherB = 2;

struct GroupedProduct {
  Schedule schedule;
  const void* a;
  const void* b;
  void* out;
  int32_t form;
  int32_t gather;
  int32_t a_width;
  int32_t out_width;
  int32_t column_tiles;
  int32_t dtype;
};

// What lies between an expert's two products: hidden = scale act(gate) up, or scale act(up).
struct ExpertUnit {
  void* projected;    // [rows, 2 width], gate first, or [rows, width]. A tuned forward may do without.
  void* d_projected;  // the same
  void* hidden;       // [rows, width]
  float* d_scales;    // [parts, rows], to be summed over the parts
  int32_t rows;       // the most that a schedule can have
  int32_t width;
  bool gated;
  bool relu2;
};

constexpr int kPairThreads = 256;

struct PairSumParams {
  const int32_t* places;
  const void* rows;
  void* out;
  int64_t count;  // of threads with work
  int32_t width;
  int32_t top_k;
  int32_t dtype;
  bool in_pieces;
};

struct ScaleGradientParams {
  const int32_t* places;
  const float* d_scales;
  DenseArray out;
  int32_t pairs;
  int32_t rows;
  int32_t parts;
};

struct UnusedRowsParams {
  const int32_t* used;
  uint16_t* data;
  int64_t pitch;  // in units of two bytes
  int32_t rows;
};

}  // namespace sennit::experts
