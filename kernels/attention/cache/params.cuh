// The parameters of the kernels that only a call with a cache needs.
#pragma once

#include "faults/params.cuh"

namespace sennit::attention::cache {

constexpr int kAppendThreads = 256;
constexpr int kJudgeThreads = 256;
constexpr int kTurnPiece = 8;  // the features that one thread turns
constexpr int kMergeThreads = 128;
constexpr int kMergeColumns = 32;  // of one warp

// The faults of the sequence `index`.
constexpr int kFaultFilled = kOwnFaults;          // it has `value` slots of `high`, and the call adds `low`
constexpr int kFaultPad = kOwnFaults + 1;         // its left pad is negative
constexpr int kFaultRow = kOwnFaults + 2;         // its row is not among the cache's `high`
constexpr int kFaultPage = kOwnFaults + 3;        // nor is its page number `low`
constexpr int kFaultSharedRow = kOwnFaults + 4;   // it writes the row `value`, which another has too
constexpr int kFaultSharedPage = kOwnFaults + 5;  // the same for a page

// Where each sequence's keys lie in a cache [entries, slots, Hk, D]. Any of the arrays may be null.
struct CacheSlots {
  const int32_t* filled;
  const int32_t* entries;
  const int32_t* leftpad;
  const int32_t* block_table;
  int32_t* verdicts;   // what cache_judge found for each sequence, if that ran: whether it is refused
  FaultSite faults;    // null without any array
  int64_t pages;       // in a row of the block table
  int32_t all_filled;  // stands in for `filled`
  int32_t added;
  int32_t capacity;  // of one sequence
  int32_t entry_count;
  int32_t page_size;
  int32_t sequences;
  int32_t reach;    // how many of a sequence's last slots its queries may see
  bool aligned;     // whether every row starts on a multiple of 16 bytes
  bool from_first;  // whether a walk's steps count from the sequence's first key, and not from the first that is seen
};

struct CacheAppend {
  TokenRows new_keys;
  TokenRows new_values;
  TokenRows keys;
  TokenRows values;
  int32_t key_pieces;  // of 16 bytes, in a key
  int32_t pieces;      // in a key and a value
};

struct CacheAppendParams {
  CacheAppend append;
  CacheSlots slots;
  int64_t rows;  // B * Tnew * Hk
  int32_t key_heads;
};

struct CacheCountParams {
  const int32_t* offsets;
  int32_t* counts;
  int32_t sequences;
};

struct TurnedRows {
  TokenRows from;
  void* to;  // dense
  int64_t pieces;
  int32_t tokens;
  int32_t heads;
  bool advances;  // whether token t stands t positions after the first
};

struct CacheTurnParams {
  TurnedRows rows[2];   // the queries, and the new keys
  TokenRows tables[2];  // cos and sin, as [1, positions, pairs]
  const int32_t* filled;
  int32_t all_filled;
  int32_t positions;
  int32_t pairs;
  int32_t size;
  bool interleaved;
};

struct CacheMergeParams {
  const float* parts;       // [splits, B, Tq, H, Dv]
  const float* parts_lse;   // [splits, B, H, Tq]
  const int32_t* refusals;  // [B]: whether a sequence's results are NaN
  DenseArray o;
  float* lse;    // or null
  int64_t rows;  // B * Tq * H
  int32_t splits;
  int32_t queries;
  int32_t heads;
  int32_t value_size;
};

}  // namespace sennit::attention::cache
