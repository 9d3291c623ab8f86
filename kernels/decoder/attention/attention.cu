// A decoder's attention, for any GPU.
#include "decoder/attention/step.cuh"

namespace sennit::decoder {

// A block owns a token.
SENNIT_KERNEL(kRowThreads, 1) decoder_shape_heads(SENNIT_PARAMS(ShapeHeadsParams) p) {
  HeadTables& tables = shared_memory<HeadTables>();
  const Shaping& s = p.shaping;
  const int64_t token = blockIdx.x;
  const int given = p.positions ? p.positions[p.is_one_run ? 0 : token] : 0;
  fill_tables(tables, s, static_cast<uint32_t>(given) + p.first_position + (p.is_one_run ? token : 0));
  sync_block();
  const int first = threadIdx.x % 32 * kRun;
  float* row = reinterpret_cast<float*>(&tables + 1) + threadIdx.x / 32 * kLargestHead;
  for (int head = threadIdx.x / 32; head < s.heads + s.key_heads; head += kRowThreads / 32) {
    const bool is_key = head >= s.heads;
    const int64_t index = is_key ? token * s.key_heads + head - s.heads : token * s.heads + head;
    float x[kRun] = {};
    if (first < s.size) load_run(x, is_key ? p.k : p.q, index * (is_key ? s.size : s.query_pitch) + first, s.dtype);
    shape_head(x, row, tables, s, is_key, s.dtype);
    if (first < s.size) store_run(is_key ? p.k_out : p.q_out, index * s.size + first, s.dtype, x);
  }
}

// A block owns a token.
SENNIT_KERNEL(kRowThreads, 1) decoder_angles(SENNIT_PARAMS(AnglesParams) p) {
  const Shaping& s = p.shaping;
  if (threadIdx.x >= 2 * s.pairs) return;
  float sine, cosine;
  exact_rotation(s, p.positions[blockIdx.x], threadIdx.x % s.pairs, sine, cosine);
  const int64_t index = int64_t{blockIdx.x} * 2 * s.pairs + threadIdx.x;
  store_float(p.cosines, index, s.dtype, cosine), store_float(p.sines, index, s.dtype, sine);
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

SENNIT_KERNEL(kJoinThreads, 8) decoder_join(SENNIT_PARAMS(JoinParams) p) { join_parts<InTurn>(p, half_dtype(p.dtype)); }

}  // namespace sennit::decoder
