// A step's attention in bf16, which overlaps the kernels before it.
#include "decoder/attention/step.cuh"

namespace sennit::decoder {

SENNIT_KERNEL(kAttendThreads, 3) decoder_hopper_attend_64(SENNIT_PARAMS(AttendStepParams) p) {
  attend_step<Overlapped, 64>(p, kBFloat16);
}

SENNIT_KERNEL(kAttendThreads, 3) decoder_hopper_attend_128(SENNIT_PARAMS(AttendStepParams) p) {
  attend_step<Overlapped, 128>(p, kBFloat16);
}

SENNIT_KERNEL(kAttendThreads, 3) decoder_hopper_attend_256(SENNIT_PARAMS(AttendStepParams) p) {
  attend_step<Overlapped, 256>(p, kBFloat16);
}

SENNIT_KERNEL(kJoinThreads, 8) decoder_hopper_join(SENNIT_PARAMS(JoinParams) p) {
  join_parts<Overlapped>(p, kBFloat16);
}

}  // namespace sennit::decoder
