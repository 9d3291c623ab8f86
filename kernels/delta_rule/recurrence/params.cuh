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

// How far the precise backward has come.
struct Progress {
  int32_t drawn;
  int32_t finished;
};

// Which heads of which sequences have a b above 1, and so are left to the precise kernels.
struct Marks {
  uint8_t* heads;      // whether any has, and then [N, HV]; null where no b can pass 1
  Progress* progress;  // in a backward
};

}  // namespace sennit::delta_rule
