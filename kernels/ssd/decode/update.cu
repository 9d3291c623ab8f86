// One token for each row of the batch. These kernels check their own slots.
#include "ssd/decode/update.cuh"

namespace sennit::ssd::decode {

struct OneToken {
  static constexpr bool kOneToken = true;
  const uint32_t start, end;
  const int64_t source;  // negative for padding or a fault

  SENNIT_DEVICE explicit OneToken(const UpdateBatch& of)
      : start(of.first_row + blockIdx.z),
        end(start + 1),
        source(checked_slot_or_null(of.faults, of.slots, of.rows, start, of.slot_count, of.null_slot,
                                    blockIdx.x == 0 && blockIdx.y == 0)) {}

  SENNIT_DEVICE bool is_idle() const { return false; }
  SENNIT_DEVICE int64_t target(uint32_t) const { return source; }
};

}  // namespace sennit::ssd::decode

using namespace sennit;
using namespace sennit::ssd;
using namespace sennit::ssd::decode;

// These are named for the state's dtype. The first two take only bf16 tokens.
SENNIT_KERNEL(kUpdateThreads, 6) ssd_update_fp32(SENNIT_PARAMS(UpdateParams) p) {
  update_runs<true>(p, OneToken(p.batch), kFloat32, kBFloat16);
}
SENNIT_KERNEL(kUpdateThreads, 8) ssd_update_bf16(SENNIT_PARAMS(UpdateParams) p) {
  update_runs<false>(p, OneToken(p.batch), kBFloat16, kBFloat16);
}
SENNIT_KERNEL(kUpdateThreads, 5) ssd_update_fp32_any(SENNIT_PARAMS(UpdateParams) p) {
  update_runs<true>(p, OneToken(p.batch), kFloat32, at_most_fp32(p.batch.dtype));
}
SENNIT_KERNEL(kUpdateThreads, 6) ssd_update_16bit_any(SENNIT_PARAMS(UpdateParams) p) {
  update_runs<false>(p, OneToken(p.batch), narrow(p.batch.state_dtype), at_most_fp32(p.batch.dtype));
}
SENNIT_KERNEL(kUpdateThreads, 8) ssd_update_general(SENNIT_PARAMS(GeneralUpdateParams) p) {
  update_elements(p, OneToken(p.batch));
}
