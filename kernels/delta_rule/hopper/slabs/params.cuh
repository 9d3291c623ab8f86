// Parameters of the scans that take the portable ones' place on an H100.
#pragma once

#include "delta_rule/portable/chunked/relay/params.cuh"

namespace sennit::delta_rule::portable {

constexpr int kSlabThreads = 32 * (kScanWarps + 1);
constexpr int kMostSlabStages = 4;
// Shared memory, before the stages and in each: so much, and so much more for every 64 keys.
constexpr int kSlabFixedBytes = 9 * 1024;
constexpr int kSlabFixedPanelBytes = 8 * 1024;
constexpr int kSlabStageBytes = 19 * 1024;
constexpr int kSlabPanelBytes = 16 * 1024;

struct SlabScanParams {
  ChunkedScanParams scan;
  TensorMap q;
  TensorMap k;
  TensorMap source;
  TensorMap result;
  int32_t stages;
  Relay relay;  // of the reverse scan
};

}  // namespace sennit::delta_rule::portable
