// The parameters and tile sizes of the attention kernels that run on every GPU.
#pragma once

#include "attention/cache/params.cuh"

namespace sennit::attention::portable {

// The rows that a block owns, and those that it visits in one step, in sixteens. The four digits are for rows of 128,
// 256, 512 and 1024 bytes. Every block fits 99 KB of shared memory, and every thread 255 registers.
constexpr int kForwardOwn = 8842;
constexpr int kForwardStep = 4442;
constexpr int kDecodeOwn = 1111;
constexpr int kDecodeStep = 4421;
constexpr int kQueriesOwn = 8842;
constexpr int kQueriesStep = 4221;
constexpr int kKeysOwn = 8442;
constexpr int kKeysStep = 2421;

// Heads of up to 512 numbers, whose columns several warps share. fp32 has half the warps.
constexpr int kWideSize = 512;
constexpr int kWideWarps = 8;
constexpr int kWideBytes = 97 * 1024;
constexpr int kForwardSlices = 2;
constexpr int kBackwardSlices = 4;

// The fused backward, for 16-bit heads of up to 128 numbers.
constexpr int kFusedSize = 128;
constexpr int kFusedOwn = 128;
constexpr int kFusedStep = 32;
constexpr int kFusedThreads = 256;
constexpr int kFusedBytes = 97 * 1024;
constexpr int kSumRows = 8;  // that lie together in its sums of dq
constexpr int kRoundThreads = 256;

constexpr int kSpareBytes = 128;  // of shared memory, for what a block sets aside
constexpr int kMostWarps = 4;
constexpr int kStatisticsThreads = 256;
constexpr int kSinkThreads = 1024;
constexpr int kStatisticsLanes = 8;  // to a row
constexpr int kUnbounded = 1 << 30;  // as a side of the window

// A score in units of log 2 is `outer`, which is positive, times one of these.
constexpr int kShapePlain = 0;   // q.k
constexpr int kShapeScaled = 1;  // inner q.k
constexpr int kShapeCapped = 2;  // tanh(inner q.k)

struct PortableAttention {
  TokenRows q;
  TokenRows k;
  TokenRows v;
  const int32_t* query_offsets;  // null unless packed
  const int32_t* key_offsets;
  int32_t sequences;
  int32_t queries;
  int32_t keys;
  int32_t key_heads;
  int32_t group;
  int32_t key_size;
  int32_t value_size;
  int32_t left;
  int32_t right;
  int32_t shaping;
  float inner;
  float outer;
  const float* slopes;   // ALiBi's, or null
  int32_t slope_stride;  // between sequences
  float slope_scale;     // takes a slope to what `outer` multiplies, and negates it
  DenseArray seed;       // null without dropout
  uint32_t dropped_below;
  float kept_scale;
};

// Blocks take one head's tiles after another's, which keeps what they share in the L2 cache. The last heads take turns
// instead, so that all their long tiles start early and the multiprocessors end together.
struct TileOrder {
  uint32_t tiles;         // of one key head in one batch entry
  uint32_t single_heads;  // counted over all batch entries and splits, as are the next
  uint32_t merged_heads;
};

struct AttendParams {
  PortableAttention problem;
  cache::CacheSlots slots;    // without a cache, one that is full
  cache::CacheAppend append;  // for a decode kernel, or one of no pieces
  void* o;                    // [splits, B, Tq, H, Dv], in fp32 if there are several
  float* lse;                 // [splits, B, H, Tq], or null
  DenseArray sinks;           // [H], or null
  int32_t* refusals;          // [B], if there are several splits
  TileOrder order;
  int32_t splits;
  float shared_parts;  // what a decode divides among the sequences by their lengths, or 0 to give each `splits`
};

struct RowStatistics {
  float lse;    // in units of log 2
  float delta;  // the sum of o * do
};

struct AttendStatisticsParams {
  TokenRows o;
  TokenRows d_o;
  const float* lse;
  RowStatistics* statistics;  // [B, H, Tq]
  int64_t rows;
  int32_t queries;
  int32_t heads;
  int32_t value_size;
};

struct SinkGradientParams {
  DenseArray sinks;
  DenseArray gradient;
  const RowStatistics* statistics;
  const int32_t* end;  // the last offset of a packed batch, or null
  int32_t batch;
  int32_t queries;
};

struct AttendBackwardParams {
  PortableAttention problem;
  TokenRows d_o;
  const RowStatistics* statistics;
  void* dq;
  void* dk;
  void* dv;
  int32_t query_pitch;  // the rows of dq from one token to the next
  int32_t key_pitch;    // and those of dk and dv
  float* dq_sums;       // for the fused pass: [B, H, Tq, kFusedSize], placed by sum_index()
  float scale;
  TileOrder order;
};

}  // namespace sennit::attention::portable
