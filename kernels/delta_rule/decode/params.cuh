// Parameters of the decode kernel.
#pragma once

#include "delta_rule/recurrence/params.cuh"
#include "faults/params.cuh"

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
  FaultSite faults;        // last, so that a sound call reads one line less of the constant cache
};

}  // namespace sennit::delta_rule
