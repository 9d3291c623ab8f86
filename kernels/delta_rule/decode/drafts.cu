// The token-by-token kernels that follow a timetable, and can store the state after every token. A thread has read its
// numbers of the starting slot before it writes any, so that slot may be among the targets.
#include "delta_rule/decode/decode.cuh"

namespace sennit::delta_rule::decode {

template <int Width, template <int> class LayoutOf, class Form>
SENNIT_DEVICE void verify_drafts(const DraftParams& p) {
  Decode<Width, LayoutOf, Form> block(p.decode);
  const slots::Passage own = p.table.passages[block.sequence];
  if (own.source < 0) return;
  if (block.packed()) block.batch = 0, block.start = own.start, block.end = own.end;
  block.entry = own.source;
  const int32_t* steps = p.table.steps + int64_t{block.sequence} * p.table.step_columns;
  int next = p.table.step_columns ? steps[0] : slots::kNowhere;
  Runs state = {};
  block.advance(state, [&](int t) {
    const int slot = next;
    if (p.table.step_columns && block.start + t + 1 < block.end) next = steps[t + 1];
    if (slot >= 0) block.store(p.steps, block.place(p.steps, slot, t * p.step_stride), state);
  });
  block.entry = own.last;
  if (own.last >= 0) block.store_last(state);
}

}  // namespace sennit::delta_rule::decode

using namespace sennit;
using namespace sennit::delta_rule;
using namespace sennit::delta_rule::decode;

SENNIT_KERNEL(128, 5) drafts_vk_fp32(SENNIT_PARAMS(DraftParams) p) {
  verify_drafts<128, AlongKeys, Tuned<kFloat32>>(p);
}
SENNIT_KERNEL(128, 6) drafts_vk_bf16(SENNIT_PARAMS(DraftParams) p) {
  verify_drafts<128, AlongKeys, Tuned<kBFloat16>>(p);
}
SENNIT_KERNEL(128, 4) drafts_vk_128(SENNIT_PARAMS(DraftParams) p) { verify_drafts<128, AlongKeys, General<true>>(p); }
SENNIT_KERNEL(128, 4) drafts_kv_128(SENNIT_PARAMS(DraftParams) p) { verify_drafts<128, AlongValues, General<true>>(p); }
SENNIT_KERNEL(256, 2) drafts_vk_256(SENNIT_PARAMS(DraftParams) p) { verify_drafts<256, AlongKeys, General<true>>(p); }
SENNIT_KERNEL(256, 1) drafts_strided_256(SENNIT_PARAMS(DraftParams) p) {
  verify_drafts<256, AlongValues, General<false>>(p);
}
