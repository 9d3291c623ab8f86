// How an engine's indices lead each sequence through a pool of states.
#pragma once

#include "faults/params.cuh"

namespace sennit::slots {

constexpr int kSlotThreads = 256;

constexpr int kFaultCount = kOwnFaults;
constexpr int kFaultLength = kOwnFaults + 1;
constexpr int kFaultSource = kOwnFaults + 2;
constexpr int kFaultLast = kOwnFaults + 3;
constexpr int kFaultStep = kOwnFaults + 4;
constexpr int kFaultSharedSlot = kOwnFaults + 5;
constexpr int kFaultSharedRow = kOwnFaults + 6;
constexpr int kFaultCheckpoint = kOwnFaults + 7;

// In the place of a slot: for padding or an empty sequence, and after a fault.
constexpr int kNowhere = -1;
constexpr int kSpoilt = -2;

// Checkpoints lie at multiples of this many tokens.
constexpr int kCheckpointTokens = 64;

// Integers or flags [sequences, columns], or null. Strides count elements.
struct IndexTable {
  const void* data;
  int64_t row_stride;
  int64_t column_stride;
  int32_t bytes;  // of an element
};

struct SlotRequest {
  DenseArray offsets;      // without them each sequence has `tokens`
  IndexTable sources;      // null: sequence n has slot n
  IndexTable counts;       // pick the column of `sources`
  IndexTable lasts;        // null: the sources
  IndexTable steps;        // where the state after each token goes; null: row n
  IndexTable resumed;      // whether the source is read; null: `resumes`
  IndexTable checkpoints;  // tokens before the checkpoint
  FaultSite faults;
  int32_t sequences;
  int32_t tokens;
  int32_t pool_size;
  int32_t null_slot;  // or -1
  int32_t least_count;
  int32_t most_count;
  int32_t most_tokens;  // of a sequence
  int32_t resumes;
  int32_t stores_last;
  int32_t step_columns;  // 0 if no state is stored after each token
  int32_t step_rows;     // of the buffer that `steps` name, or -1 if they name the pool's slots
};

// One sequence's way through the pool.
struct Passage {
  int32_t start;  // among the tokens of the whole batch
  int32_t end;
  int32_t source;  // a slot, kNowhere or kSpoilt
  int32_t last;    // the slot for the last state, or kNowhere
  int32_t column;  // that the count picked
  int32_t resumed;
  int32_t checkpoint;  // 0 for none
};

// A dense result with a row for each token, or null.
struct OutputRows {
  uint16_t* data;
  int64_t row_halves;  // 16-bit words in a row
};

// What the kernels of a step read.
struct Timetable {
  Passage* passages;
  int32_t* steps;  // [sequences, step_columns]: a slot or kNowhere for each token
  int32_t step_columns;
};

struct TimetableParams {
  SlotRequest request;
  Timetable table;
  OutputRows out;
  int32_t* cut_offsets;  // [2 sequences + 1] or null: the sequences, each cut in two at its checkpoint
};

// States [entries, heads, rows, columns]. Strides count elements.
struct StateStack {
  void* data;
  int64_t strides[4];
  int32_t dtype;
};

constexpr int kFromSources = 0;
constexpr int kToLasts = 1;
constexpr int kAtCheckpoints = 2;

struct MoveParams {
  const Passage* passages;
  StateStack from;
  StateStack to;
  OutputRows out;
  const int32_t* scanned;  // or null. If it holds 0 the scan found a fault, and nothing moves.
  int64_t elements;        // of a state
  int32_t rows;
  int32_t columns;
  int32_t way;
  int32_t in_runs;  // whether the states of both stacks are dense, aligned to runs of 4 and not fp64
};

}  // namespace sennit::slots
