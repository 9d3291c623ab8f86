// Turns the inputs of the recurrence into its gates.
#pragma once

#include "delta_rule/activations.cuh"
#include "delta_rule/recurrence/params.cuh"
#include "tiles/runs.cuh"

namespace sennit::delta_rule {

// The gates of N channels. `rate` is exp(A_log).
template <int N>
SENNIT_DEVICE void activate_gates(Gate (&gates)[N], const Recurrence& in, const float (&g)[N], const float (&bias)[N],
                                  float rate) {
  if (in.gate == kBoundedGate) {
#pragma unroll
    for (int i = 0; i < N; ++i) gates[i] = apply_floor(bounded_gate(g[i] + bias[i], rate, in.lower_bound));
  } else if (in.gate == kUnboundedGate) {
#pragma unroll
    for (int i = 0; i < N; ++i) gates[i] = unbounded_gate(g[i] + bias[i], rate);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) gates[i] = plain_gate(g[i]);
  }
}

}  // namespace sennit::delta_rule
