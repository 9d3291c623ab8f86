// A call's inputs and options, as the kernels of every route get them.
#pragma once

#include "tiles/params.cuh"

namespace sennit::delta_rule {

constexpr int kGivenGate = 0;
constexpr int kUnboundedGate = 1;
constexpr int kBoundedGate = 2;

struct Recurrence {
  TokenRows q;
  TokenRows k;
  TokenRows v;
  TokenRows g;
  TokenRows beta;
  DenseArray a_log;
  DenseArray dt_bias;
  int32_t tokens;
  int32_t sequences;
  int32_t key_heads;
  int32_t value_heads;
  int32_t group;
  int32_t key_size;
  int32_t value_size;
  int32_t normalize;
  int32_t gate;
  float lower_bound;
  float beta_ceiling;
  float scale;
};

}  // namespace sennit::delta_rule
