#pragma once

#include "experts/params.cuh"

namespace sennit::experts::portable {

constexpr int kProductThreads = 256;
constexpr int kProductColumns = 128;
// For 16-bit factors: three stages of four panels.
constexpr int kTensorBytes = 3 * 4 * 8192;
// For any: 16 values of the summed index, for both factors.
constexpr int kScalarDepth = 16;
constexpr int kScalarBytes = 2 * kScalarDepth * (kTileRows + 4) * 4;

struct PortableProductParams {
  GroupedProduct product;
};

constexpr int kUnitThreads = 128;

struct ExpertUnitParams {
  Schedule schedule;
  ExpertUnit unit;
  int32_t dtype;
};

}  // namespace sennit::experts::portable
