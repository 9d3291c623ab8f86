// Several tokens for each sequence, by a timetable. The state stays in fp32 between them.
#include "ssd/decode/update.cuh"

namespace sennit::ssd::decode {

struct Drafts {
  static constexpr bool kOneToken = false;
  const int32_t* steps;  // or null
  uint32_t start, end;
  int source, last;

  SENNIT_DEVICE explicit Drafts(const UpdateBatch& of) {
    const int64_t sequence = of.first_row + blockIdx.z;
    const slots::Passage own = of.table.passages[sequence];
    steps = of.table.step_columns ? of.table.steps + sequence * of.table.step_columns : nullptr;
    start = own.start, end = own.end, source = own.source, last = own.last;
  }

  SENNIT_DEVICE bool is_idle() const { return source < 0; }
  SENNIT_DEVICE int target(uint32_t token) const {
    return steps ? steps[token - start] : token + 1 == end ? last : slots::kNowhere;
  }
};

}  // namespace sennit::ssd::decode

using namespace sennit;
using namespace sennit::ssd;
using namespace sennit::ssd::decode;

// These are named for the state's dtype. The first two take only bf16 tokens.
SENNIT_KERNEL(kUpdateThreads, 5) ssd_drafts_fp32(SENNIT_PARAMS(UpdateParams) p) {
  update_runs<true>(p, Drafts(p.batch), kFloat32, kBFloat16);
}
SENNIT_KERNEL(kUpdateThreads, 5) ssd_drafts_bf16(SENNIT_PARAMS(UpdateParams) p) {
  update_runs<false>(p, Drafts(p.batch), kBFloat16, kBFloat16);
}
SENNIT_KERNEL(kUpdateThreads, 4) ssd_drafts_fp32_any(SENNIT_PARAMS(UpdateParams) p) {
  update_runs<true>(p, Drafts(p.batch), kFloat32, at_most_fp32(p.batch.dtype));
}
SENNIT_KERNEL(kUpdateThreads, 4) ssd_drafts_16bit_any(SENNIT_PARAMS(UpdateParams) p) {
  update_runs<false>(p, Drafts(p.batch), narrow(p.batch.state_dtype), at_most_fp32(p.batch.dtype));
}
SENNIT_KERNEL(kUpdateThreads, 8) ssd_drafts_general(SENNIT_PARAMS(GeneralUpdateParams) p) {
  update_elements(p, Drafts(p.batch));
}
