// A decoder's attention, for any GPU.
#include "decoder/attention/step.cuh"

namespace sennit::decoder {

// A block owns a token.
SENNIT_KERNEL(kRowThreads, 1) decoder_shape_heads(SENNIT_PARAMS(ShapeHeadsParams) p) {
  HeadTables& tables = shared_memory<HeadTables>();
  const Shaping& s = p.shaping;
  const int64_t token = blockIdx.x;
  const int given = p.positions ? p.positions[p.is_one_run ? 0 : token] : 0, bytes = element_bytes(s.dtype);
  fill_tables(tables, s, static_cast<uint32_t>(given) + p.first_position + (p.is_one_run ? token : 0));
  sync_block();
  for (int head = threadIdx.x / 32; head < s.heads + s.key_heads; head += kRowThreads / 32) {
    const bool is_key = head >= s.heads;
    const int64_t index = is_key ? token * s.key_heads + head - s.heads : token * s.heads + head;
    const uint8_t* source =
        static_cast<const uint8_t*>(is_key ? p.k : p.q) + index * (is_key ? s.size : s.query_pitch) * bytes;
    uint8_t* target = static_cast<uint8_t*>(is_key ? p.k_out : p.q_out) + index * s.size * bytes;
    if (s.dtype == kBFloat16) {
      shape_head<kLargestHead>(target, source, tables, s, is_key, kBFloat16);
    } else {
      shape_head<kLargestHead>(target, source, tables, s, is_key, s.dtype);
    }
  }
}

SENNIT_KERNEL(kAttendThreads, 3) decoder_attend_64(SENNIT_PARAMS(AttendStepParams) p) {
  attend_step<InTurn, 64>(p, half_dtype(p.shaping.dtype));
}

SENNIT_KERNEL(kAttendThreads, 3) decoder_attend_128(SENNIT_PARAMS(AttendStepParams) p) {
  attend_step<InTurn, 128>(p, half_dtype(p.shaping.dtype));
}

SENNIT_KERNEL(kAttendThreads, 3) decoder_attend_256(SENNIT_PARAMS(AttendStepParams) p) {
  attend_step<InTurn, 256>(p, half_dtype(p.shaping.dtype));
}

SENNIT_KERNEL(kLargestHead, 4) decoder_join(SENNIT_PARAMS(JoinParams) p) { join_parts<InTurn>(p, half_dtype(p.dtype)); }

}  // namespace sennit::decoder
