// The forward of a packed batch's brief sequences: o_i is the sum over j <= i of P_ij e_j.
#include "delta_rule/brief/states.cuh"

namespace sennit::delta_rule::brief {

template <class Form>
SENNIT_DEVICE void find_outputs(const Sequence<Form>& s, int first) {
  const Recurrence& in = s.in;
  const int value = first + threadIdx.x;
  sync_block();
  s.for_runs([&](int token, int column) {
    s.stage(kErrors, token, column, s.fetch(in.v, s.head, token, first + column, in.value_size, kBFloat16), kBFloat16,
            1.0f);
  });
  sync_block();
  if (value >= in.value_size) return;
  uint16_t* o = s.p.result + s.pair_index(0) * in.value_size + value;
  s.solve([&](int i, float x) {
    if (i < s.length) o[i * in.value_heads * in.value_size] = pack_bf16(x, 0.0f);
  });
  if (s.p.tables) States<Form>(s).record_values(kWritten, kWrites, value);
}

template <class Form>
SENNIT_DEVICE void forward(const BriefParams& p) {
  const Recurrence& in = p.inputs;
  for_sequences<Form>(p, [&](Sequence<Form>& s) {
    s.find_norms();
#pragma unroll 1
    for (s.head = s.key_head * in.group; s.head < (s.key_head + 1) * in.group; ++s.head) {
      if (s.length > 0) {
        find_scores(s, false);
#pragma unroll 1
        for (int first = 0; first < in.value_size; first += kBriefThreads) find_outputs(s, first);
      }
      sync_block();
      if (p.last_state) States<Form>(s).write(kWritten, kWritten);
    }
  });
}

SENNIT_KERNEL(kBriefThreads, 8) gdn_brief_forward_8(SENNIT_PARAMS(BriefParams) p) { forward<FormOf<true, true>>(p); }
SENNIT_KERNEL(kBriefThreads, 6) gdn_brief_forward(SENNIT_PARAMS(BriefParams) p) { forward<FormOf<true, false>>(p); }
SENNIT_KERNEL(kBriefThreads, 8) kda_brief_forward_8(SENNIT_PARAMS(BriefParams) p) { forward<FormOf<false, true>>(p); }
SENNIT_KERNEL(kBriefThreads, 6) kda_brief_forward(SENNIT_PARAMS(BriefParams) p) { forward<FormOf<false, false>>(p); }

}  // namespace sennit::delta_rule::brief
