// The tags by which the host names an element type. They are the discriminants of Rust's DType.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

constexpr int kFloat32 = 0;
constexpr int kFloat16 = 1;
constexpr int kBFloat16 = 2;
constexpr int kFloat64 = 3;
constexpr int kInt32 = 4;
constexpr int kInt64 = 5;

}  // namespace sennit
