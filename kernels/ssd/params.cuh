// What the Mamba-2 kernels of every route share.
#pragma once

#include "faults/params.cuh"

namespace sennit::ssd {

// Kinds of fault. `faults.rs` says what each one means.
constexpr int kFaultChunkOffset = kOwnFaults;
constexpr int kFaultLongChunk = kOwnFaults + 1;
constexpr int kFaultUncovered = kOwnFaults + 2;
constexpr int kFaultWrongChunk = kOwnFaults + 3;
constexpr int kFaultLastPick = kOwnFaults + 4;
constexpr int kFaultIntermediatePick = kOwnFaults + 5;
constexpr int kFaultChunkId = kOwnFaults + 6;
constexpr int kFaultTail = kOwnFaults + 7;
constexpr int kFaultStrayChange = kOwnFaults + 8;
constexpr int kFaultMissingChange = kOwnFaults + 9;
constexpr int kFaultPaddedStart = kOwnFaults + 10;
constexpr int kFaultPaddedEnd = kOwnFaults + 11;

// How dt + dt_bias becomes a step.
struct StepRule {
  int32_t softplus;
  float low;
  float high;
};

}  // namespace sennit::ssd
