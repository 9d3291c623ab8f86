// The sizes by which the host lays out kernels that work on squares.
#pragma once

#include "tiles/params.cuh"

namespace sennit::ssd {

constexpr int kSide = 64;
// Four warps share a square, and each owns 16 rows of a product.
constexpr int kSquareThreads = 128;

constexpr int kNarrowSquareBytes = kSide * (kSide * 2 + 16);
constexpr int kWideSquareBytes = kSide * (kSide * 4 + 16);
// Of four warps.
constexpr int kStagingBytes = kSide * (kSide + 8) * 4;

}  // namespace sennit::ssd
