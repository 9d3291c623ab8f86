// What comes before and after the public attention in a batch-invariant step, with the bits of the public rotation and
// of the public gate.
#include "decoder/attention/shaping.cuh"
#include "decoder/batch/rows.cuh"
#include "decoder/chain/norm.cuh"
#include "layer/rotary.cuh"

namespace sennit::decoder {

// Block (part, row) has a team for each of some heads of q, k and v. The last two go to the caches.
SENNIT_KERNEL(kRowThreads, 1) decoder_hopper_append(SENNIT_PARAMS(AppendParams) p) {
  Overlapped::release();
  const Shaping& s = p.shaping;
  auto& angles = shared_memory<float[2][kLargestHead / 2]>();
  const int row = blockIdx.y, team = s.size / (2 * kRun), lane = threadIdx.x % team;
  const int number = (blockIdx.x * kRowThreads + threadIdx.x) / team;
  const int kind = (number >= s.heads) + (number >= s.heads + s.key_heads);
  const int head = min(number - (kind > 0) * s.heads - (kind > 1) * s.key_heads, kind ? s.key_heads - 1 : s.heads);
  if (threadIdx.x < s.pairs)
    exact_rotation(s, p.rows.positions[row], threadIdx.x, angles[0][threadIdx.x], angles[1][threadIdx.x]);
  const bool rotates = lane * kRun < s.pairs;
  const int first = lane * kRun + (rotates ? 0 : s.pairs), second = first + (rotates ? s.pairs : team * kRun - s.pairs);
  const NormWeight& norm = kind ? s.k_norm : s.q_norm;
  NormShare share(norm, {first, second});
  const int pitch = kind ? s.size : s.query_pitch, heads = kind ? s.key_heads : s.heads;
  const uint16_t* const source = p.inputs[kind] + (int64_t{row} * heads + head) * pitch;
  void* target = p.q + (int64_t{row} * heads + head) * s.size;
  if (kind) {
    const bool stores = number < s.heads + 2 * s.key_heads && p.rows.slots[row] >= 0;
    target = stores ? key_address(p.rows, p.pools[kind - 1], row, p.rows.lengths[row], head) : nullptr;
  }
  sync_block();

  Overlapped::wait();
  share.load(source);
  const float r = inverse_rms(share.squares(team), s.size, norm.eps);
#pragma unroll
  for (int i = 0; i < kRun && kind < 2; ++i) {
    float &a = share.u[0][i], &b = share.u[1][i];
    if (norm.weight.data) a = a * r * share.w[0][i], b = b * r * share.w[1][i];
    if (!rotates) continue;
    const float sine = angles[0][first + i], cosine = angles[1][first + i];
    layer::Turn{cosine, cosine, sine, sine}.apply<false>(a, b);
  }
  if (target) store_run(target, first, kBFloat16, share.u[0]), store_run(target, second, kBFloat16, share.u[1]);
}

// A thread takes one run of attention's result, in place.
SENNIT_KERNEL(kRowThreads, 1) decoder_hopper_gate(SENNIT_PARAMS(OutputGateParams) p) {
  Overlapped::release();
  const int64_t at = (int64_t{blockIdx.x} * kRowThreads + threadIdx.x) * kRun;
  const uint16_t* const gates = pinned(p.gates + (at / p.size + 1) * p.size + at);
  Overlapped::wait();
  if (at >= p.count) return;
  float gate[kRun], out[kRun];
  load_run(gate, gates, 0, kBFloat16), load_run(out, p.out, at, kBFloat16);
#pragma unroll
  for (int i = 0; i < kRun; ++i) out[i] *= sigmoid(gate[i]).value;
  store_run(p.out, at, kBFloat16, out);
}

}  // namespace sennit::decoder
