// Parameters of the scans that take the portable ones' place on an H100.
#pragma once

#include "delta_rule/portable/chunked/params.cuh"

namespace sennit::delta_rule::portable {

constexpr int kSlabThreads = 32 * (kScanWarps + 1);
constexpr int kMostSlabStages = 4;
// Shared memory: the barriers, and for each stage so much, and so much more for every 64 keys.
constexpr int kSlabBarrierBytes = 1024;
constexpr int kSlabStageBytes = 19 * 1024;
constexpr int kSlabPanelBytes = 16 * 1024;

struct SlabScanParams {
  ChunkedScanParams scan;
  TensorMap q;
  TensorMap k;
  TensorMap source;
  int32_t stages;
};

}  // namespace sennit::delta_rule::portable
