// Parameters of the head's kernels.
#pragma once

#include "faults/params.cuh"

namespace sennit::head {

constexpr int kLogitThreads = 1024;  // at most
constexpr int kLogitRing = 4;        // pieces that a thread has in flight
constexpr int kLogitSumBytes = 1152;
constexpr int kHeavyShare = 60;
// Of a score. Past it the logits are so coarse that the heavy classes are not known, and the rounded one stays.
constexpr int kMostCorrection = 2;

constexpr int kRescaleThreads = 1024;

constexpr int kFaultTarget = kOwnFaults;

// A tensor [batch, rows, classes], or null. Strides count elements.
struct LogitRows {
  void* data;
  int64_t batch_stride;
  int64_t row_stride;
  int64_t class_stride;
};

// Each pointer to numbers has one for each row, or is null.
struct LogitParams {
  LogitRows logits;
  LogitRows gradient;  // in the same dtype, and perhaps in the same place
  LogitRows hidden;    // With the weight [V, width] and the bias, what the logits were rounded from. All may be null.
  LogitRows weight;
  DenseArray bias;
  DenseArray target;
  const float* d_log_probs;
  const float* d_entropy;
  float* log_probs;
  float* entropy;
  float* log_sum_sq_probs;
  float* mean_logits;
  int32_t* is_top1;
  FaultSite faults;
  int64_t ignore_index;
  uint32_t inner;  // rows of each batch
  int32_t classes;
  int32_t width;
  int32_t dtype;
  int32_t held;   // of a thread's pieces, which stay in shared memory beside its ring
  float scale;    // 1 / temperature
  float softcap;  // or 0
  float smoothing;
  float sign;
  bool in_pieces;  // Rows of the hidden states and the weight are whole, aligned pieces.
  bool ignores;
  bool all_sums;  // and not only that of the exponentials
};

struct RescaleParams {
  void* values;  // from a multiple of 16 bytes
  const float* factor;
  int64_t count;
  int32_t dtype;
};

}  // namespace sennit::head
