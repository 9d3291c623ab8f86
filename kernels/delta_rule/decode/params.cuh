// Parameters of the decode kernel.
#pragma once

#include "delta_rule/recurrence/params.cuh"
#include "slots/params.cuh"

namespace sennit::delta_rule {

// A block holds this many rows of a state [V, K].
constexpr int kDecodeValues = 32;
// K and V of the tuned kernels.
constexpr int kDecodeTunedSize = 128;

// Bytes of shared memory for each thread.
constexpr int kDecodeThreadBytes = 44;

// A stack of states, or null. Strides count elements.
struct DecodeStates {
  void* data;
  int64_t entry_stride;
  int64_t head_stride;
  int64_t key_stride;
  int64_t value_stride;
  int32_t dtype;
};

struct DecodeParams {
  Recurrence inputs;
  DecodeStates initial_state;
  DecodeStates final_state;
  DenseArray offsets;
  DenseArray slots;
  void* o;
  int32_t slot_count;
  int32_t first_sequence;  // that of the blocks with z = 0
  int32_t scalar_gate;     // whether all key channels read the same g and dt_bias
  int32_t null_slot;
  FaultSite faults;  // last, so that a sound call reads one line less of the constant cache
};

// The timetable takes the place of the offsets, the slots and their checks.
struct DraftParams {
  DecodeParams decode;
  slots::Timetable table;
  DecodeStates steps;   // the stack that gets a state for each token
  int64_t step_stride;  // from one token's state to the next within an entry: 0 in a pool
};

}  // namespace sennit::delta_rule
