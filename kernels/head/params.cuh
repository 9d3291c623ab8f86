// Parameters of the kernel that works on rows of logits.
#pragma once

#include "faults/params.cuh"

namespace sennit::head {

constexpr int kLogitThreads = 1024;  // at most
constexpr int kLogitRing = 4;        // pieces that a thread has in flight
constexpr int kLogitSumBytes = 1024;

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
  int32_t dtype;
  int32_t held;   // of a thread's pieces, which stay in shared memory beside its ring
  float scale;    // 1 / temperature
  float softcap;  // or 0
  float smoothing;
  float sign;
  bool ignores;
  bool all_sums;  // and not only that of the exponentials
};

}  // namespace sennit::head
