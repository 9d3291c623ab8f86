// What the host passes to the attention kernels for H100.
#pragma once

#include "attention/cache/params.cuh"
#include "attention/offsets/params.cuh"

namespace sennit::attention::hopper {

constexpr int kSharedBytes = 227 * 1024;
constexpr int kHelperThreads = 256;

// The threads of a block: one warpgroup that loads, and its workers.
constexpr int kTwoWorkers = 3 * 128;
constexpr int kThreeWorkers = 4 * 128;

// A warpgroup's rows, and the columns of one copy.
constexpr int kPartRows = 64;
constexpr int kPanelColumns = 64;

// The backward pads the front of each sequence's queries to whole slots.
constexpr int kSlotRows = 128;

// No length reaches this, so it is a side of a window that hides nothing.
constexpr int kUnbounded = 1 << 29;

// For each pass and head size: the rows that a block keeps, and the rows of the other side that it takes in one step.
constexpr int kForwardRows64 = 192;
constexpr int kForwardRows = 128;
constexpr int kForwardStep = 128;
constexpr int kForwardStep256 = 80;
constexpr int kQueryRows = kSlotRows;
constexpr int kQueryStep = 128;
constexpr int kQueryStep192 = 80;
constexpr int kQueryStep256 = 64;
constexpr int kKeyRows = 128;
constexpr int kKeyRowsWide = 64;
constexpr int kKeyStep64 = 128;
constexpr int kKeyStep = 64;

// A map of a forward's keys has this many rows.
constexpr int kMapRows = 1 << 30;

// Of a decode: the blocks that find its scores, and those that add up its values.
constexpr int kScoreThreads = 128;
constexpr int kValueThreads = 128 + 32;
constexpr int kValueBytes = 97 * 1024;

// `query_at` and `key_at` are the last coordinate in the maps: its index in a dense batch, its offset in a packed one.
struct Sequence {
  int query_at;
  int queries;
  int key_at;
  int keys;
  int slot;        // its first
  int first_tile;  // in the table
};

// The sequence of each tile of a packed batch. Both pointers are null in a dense one.
struct TileTable {
  Sequence* entries;
  int* count;
  int capacity;
  int rows;  // of a tile
};

struct Batch {
  TileTable table;
  int sequences;
  int queries;  // of a dense sequence, or of all packed ones
  int keys;
  int heads;
  int key_heads;
  int group;
  int padded_queries;  // in all slots of one head
};

// How far the last coordinate of a forward's map moves for an entry of the batch or cache, a token and a head.
struct Steps {
  int entry;
  int token;
  int head;
};

// Where a forward finds its keys and values. A dense batch is a full cache, and a packed one has no slots.
struct KeyPlaces {
  cache::CacheSlots slots;
  Steps steps[2];
  int box_rows;  // they divide a step and a page
};

// Rows that are dense but for their tokens' `pitch`.
struct ResultRows {
  uint16_t* data;
  int pitch;
  int size;
};

// The block keeps rows of `kept`, and walks along `walked`. Either is q and dO, or k and v. The forward has no dO.
struct PassParams {
  TensorMap kept[2];
  TensorMap walked[2];
  Batch batch;
  KeyPlaces places;
  int first_head;  // a launch may take only some of a dense batch's heads, which count on from sequence to sequence
  int head_count;
  int parts;        // how many of the batch's key heads stand for one, each with a part of its group
  int runs_beside;  // whether the pass does not need the kernel before it
  int* tickets;     // starts at 0; null if the blocks take the items in turn
  int paired;       // whether a ticket is for two tiles of keys
  int left;
  int right;
  float cap_scale;  // from q.k to the argument of tanh, or 0 without a softcap
  float exp_scale;  // from q.k, or from its tanh, to bits
  float scale;
  ResultRows results[2];    // o, dq, or dk and dv
  DenseArray sinks;         // the forward's, or null
  uint8_t* d_scores;        // where dS waits for the pass that gives dq, or null
  float* lse;               // the forward's, or null
  float* part_sums[2];      // take the place of dk and dv, as dense arrays, if there are several parts
  const float* shifts;      // lse in bits, for each head and padded query, placed by column_slot()
  const float* deltas;      // the sums of o * dO, likewise
  float* dq_sums;           // what the fused pass adds to, for each head and padded query
  const int* large_shifts;  // for each head of each slot, whether a weight there may reach its bound
  int slot_count;           // of those
};

// A launch takes some sequences of a dense batch. Its pass has no kept rows.
struct DecodeAttentionParams {
  PassParams pass;
  TokenRows q;
  float* scores;  // [sequences, key heads, tiles, rows, step]
  int tiles;
  int parts;  // the blocks that share one head's scores
  int first_sequence;
  int key_size;
};

// Block 0 fills the table of query tiles, and block 1 that of key tiles.
struct TileTableParams {
  TileTable tables[2];
  offsets::OffsetCheck batch;
  int* tickets;  // is set to 0
};

// For dk and dv. The sums are [tokens, heads, parts, size].
struct PartParams {
  const float* sums[2];
  ResultRows results[2];
  const int* tile_count;  // of a packed batch, which is 0 if its offsets are bad; or null
  int rows;               // tokens times heads
  int heads;
  int parts;
  int dtype;
};

// Of the kernels before and after the backward's passes.
struct SlotParams {
  Batch batch;
  TokenRows o;
  TokenRows d_o;
  const float* lse;
  float* shifts;
  int* large_shifts;
  float* deltas;
  float* dq_sums;  // null unless the pass is fused
  ResultRows dq;
  int* tickets;  // one counter for each launch of a pass
  int ticket_count;
  int sum_size;  // the columns of dq_sums: 64 or 128
  int value_size;
  float scale;
};

}  // namespace sennit::attention::hopper
