// What batch_invariant does about a b above 1.
#include "delta_rule/packed/params.cuh"
#include "faults/checks.cuh"

namespace sennit::delta_rule {

// The precise kernels take no empty sequence.
SENNIT_KERNEL(kCloseThreads, 1) delta_rule_mark_all(SENNIT_PARAMS(MarkAllParams) p) {
  const int64_t own = int64_t{blockIdx.x} * kCloseThreads + threadIdx.x, sequence = own / p.heads;
  const auto offset = [&](int64_t i) { return load_offset(p.offsets.data, i, p.offsets.dtype, p.tokens); };
  if (own >= p.count || (p.offsets.data && offset(sequence + 1) <= offset(sequence))) return;
  p.marks[0] = p.marks[1 + own] = 1;
}

// Reports it, and gives NaN to the results of its head. A block takes one head (y) of one sequence (x).
SENNIT_KERNEL(kCloseThreads, 1) delta_rule_check_beta(SENNIT_PARAMS(BetaCheckParams) p) {
  const int sequence = blockIdx.x, head = blockIdx.y, row = p.offsets.data ? 0 : sequence;
  const auto offset = [&](int i) { return load_offset(p.offsets.data, i, p.offsets.dtype, p.tokens); };
  const int begin = p.offsets.data ? offset(sequence) : 0, end = p.offsets.data ? offset(sequence + 1) : p.tokens;
  bool is_large = false;
  for (int token = begin + threadIdx.x; token < end; token += kCloseThreads)
    is_large |= load_float(p.beta.data, row_index(p.beta, row, token, head), p.beta.dtype) > 1.0f;
  if (!any_in_block(is_large)) return;
  if (threadIdx.x == 0) report(p.faults, {kFaultBeta});
  for (int token = begin; token < end; ++token) {
    const int64_t first = ((int64_t{row} * p.tokens + token) * p.heads + head) * p.value_size;
    for (int i = threadIdx.x; i < p.value_size; i += kCloseThreads) store_float(p.o.data, first + i, p.o.dtype, kNaN);
  }
  if (!p.final_state.data) return;
  const int64_t first = (int64_t{sequence} * p.heads + head) * p.state_size;
  for (int i = threadIdx.x; i < p.state_size; i += kCloseThreads)
    store_float(p.final_state.data, first + i, p.final_state.dtype, kNaN);
}

}  // namespace sennit::delta_rule
