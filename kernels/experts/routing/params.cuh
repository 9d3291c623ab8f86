#pragma once

#include "tiles/params.cuh"

namespace sennit::experts::routing {

constexpr int kRoutingThreads = 64;

struct RoutingParams {
  DenseArray logits;
  DenseArray bias;
  void* weights;  // in the logits' dtype. In a backward, their gradient.
  int64_t* index;
  void* d_logits;
  int32_t tokens;
  int32_t experts;
  int32_t top_k;
  int32_t groups;
  int32_t top_groups;
  float scale;
  bool sigmoid;
  bool normalize;
};

}  // namespace sennit::experts::routing
