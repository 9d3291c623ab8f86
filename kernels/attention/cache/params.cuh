// The parameters of the kernels that only a call with a cache needs.
#pragma once

#include "tiles/params.cuh"

namespace sennit::attention::cache {

constexpr int kAppendThreads = 256;
constexpr int kMergeThreads = 128;
constexpr int kMergeColumns = 32;  // of one warp

// Where each sequence's keys lie in a cache [entries, slots, Hk, D]. Any of the arrays may be null.
struct CacheSlots {
  const int32_t* filled;
  const int32_t* entries;
  const int32_t* leftpad;
  const int32_t* block_table;
  int64_t pages;       // in a row of the block table
  int32_t all_filled;  // stands in for `filled`
  int32_t added;
  int32_t capacity;  // of one sequence
  int32_t entry_count;
  int32_t page_size;
  bool aligned;  // whether every row starts on a multiple of 16 bytes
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

struct CacheMergeParams {
  const float* parts;      // [splits, B, Tq, H, Dv]
  const float* parts_lse;  // [splits, B, H, Tq]
  DenseArray o;
  float* lse;    // or null
  int64_t rows;  // B * Tq * H
  int32_t splits;
  int32_t queries;
  int32_t heads;
  int32_t value_size;
};

}  // namespace sennit::attention::cache
