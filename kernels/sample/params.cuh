// The choice of a token from each row of logits. A row is cut into segments, each of which one warp reads at once.
#pragma once

#include "faults/params.cuh"

namespace sennit::sample {

constexpr int kSegment = 256;
constexpr int kSummaryThreads = 256;
constexpr int kChoiceThreads = 1024;
constexpr int kDigits = 256;
// The shared memory of a choice, which is followed by two floats for each segment.
constexpr int kChoiceBytes = (kChoiceThreads / 32 + 1) * kDigits * 4 + 512;

// The entries of `seen`.
constexpr int kInPrompt = 1;
constexpr int kChosen = 2;

// A fault's index is the row. For a setting, its value is the float's bits.
constexpr int kFaultLogits = kOwnFaults;
constexpr int kFaultTemperature = kOwnFaults + 1;
constexpr int kFaultTopP = kOwnFaults + 2;
constexpr int kFaultMinP = kOwnFaults + 3;
constexpr int kFaultRepetition = kOwnFaults + 4;
constexpr int kFaultPresence = kOwnFaults + 5;

struct Summary {
  float top;        // the largest score, or NaN if a logit is NaN or +infinity
  int32_t first;    // the first token that has it
  float mass;       // the sum of exp((score - top) / temperature)
  float logit_top;  // the same two of the logits, for the log-probability
  float logit_mass;
};

// Every array but `banned` has an entry for each row, and any may be null.
struct SampleParams {
  const void* logits;
  int64_t row_stride;
  int64_t token_stride;
  DenseArray temperature;
  DenseArray top_k;
  DenseArray top_p;
  DenseArray min_p;
  DenseArray seeds;
  DenseArray positions;
  DenseArray slots;
  DenseArray repetition_penalty;
  DenseArray presence_penalty;
  DenseArray banned;
  DenseArray banned_until;
  uint8_t* seen;
  int64_t slot_stride;
  int64_t seen_stride;
  int64_t slot_count;
  Summary* summaries;  // [rows, segments]
  int32_t* tokens;
  float* log_probs;
  FaultSite faults;  // without a record, only token -1 tells of a fault
  int32_t rows;
  int32_t vocabulary;
  int32_t segments;
  int32_t blocks_per_row;  // of the summaries
  int32_t banned_count;
  int32_t dtype;
};

}  // namespace sennit::sample
