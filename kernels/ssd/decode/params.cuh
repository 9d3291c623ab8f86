// Parameters of the kernels that advance states token by token.
#pragma once

#include "slots/params.cuh"
#include "ssd/params.cuh"

namespace sennit::ssd {

constexpr int kUpdateThreads = 128;
// A thread's share of a state in the kernels for Mamba-2.
constexpr int kUpdateRows = 4;
constexpr int kUpdateColumns = 8;

// What both forms of the update know.
struct UpdateBatch {
  void* state;
  int64_t slot_stride;
  DenseArray slots;
  int64_t slot_count;
  FaultSite faults;
  void* out;
  int32_t state_dtype;
  int32_t dtype;  // of x and out
  int32_t rows;
  int32_t first_row;  // of the batch, for the blocks with z = 0
  uint32_t head_size;
  uint32_t state_size;
  uint32_t group_reciprocal;  // 2^31 / (heads to a group), rounded up
  uint32_t lane_bits;         // log2 of the lanes in a team
  StepRule rule;
  int32_t gated;
  int32_t null_slot;
  slots::Timetable table;  // for drafts, in the place of the slots
};

// A tensor [b, H, P] or [b, G, N] of bf16, fp16 or fp32, within reach of 32-bit offsets. Strides count bytes. An absent
// one has strides 0 and some readable address, because a branch around its load would make later loads wait.
struct NearTensor {
  const uint8_t* data;
  uint32_t strides[3];
  uint16_t selector;  // for permute_bytes(), to make an fp32 of an element's top and bottom halves, or 0 if absent
  uint8_t top;        // the offset of the top half
  bool fp16;
};

struct UpdateParams {
  UpdateBatch batch;
  uint32_t head_runs;  // strides of the state, in runs of 4 elements
  uint32_t row_runs;
  NearTensor dt;
  NearTensor dt_bias;
  NearTensor a;
  NearTensor x;
  NearTensor b;
  NearTensor c;
  NearTensor d;
  NearTensor z;
};

// A tensor of three dimensions, or null. Strides count elements.
struct StridedTensor {
  const void* data;
  int64_t strides[3];
  int32_t dtype;
};

struct GeneralUpdateParams {
  UpdateBatch batch;
  int64_t state_strides[3];  // [H, P, N]
  StridedTensor a;           // [H, P, N]
  StridedTensor b;           // [b, G, N]
  StridedTensor c;
  StridedTensor x;  // [b, H, P]
  StridedTensor dt;
  StridedTensor dt_bias;
  StridedTensor d;
  StridedTensor z;
};

}  // namespace sennit::ssd
