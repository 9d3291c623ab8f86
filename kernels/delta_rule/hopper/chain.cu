// Joins the summaries of a cut sequence's pieces, in fp32 and in order, so that all pieces can then run at once:
//   forward: S_out = M S_in + H        backward: dS_in = M^T dS_out + J
// Each result replaces its H or J. Columns of a state are independent, so a block takes a few of them.
#include "delta_rule/hopper/params.cuh"
#include "primitives/barrier.cuh"
#include "primitives/math.cuh"

namespace sennit::delta_rule::hopper {

using Quad = Vector<float, 4>;
constexpr int kQuads = kStateSize / 4 / kHelperThreads;

struct ChainShared {
  Quad state[kHeadSize][kChainColumns / 4];
  float transition[kHeadSize][kHeadSize + 1];  // padded, to be read along rows or columns
};
static_assert(sizeof(ChainShared) <= kChainSharedBytes && kHelperThreads == 2 * kHeadSize && kChainColumns == 16);

SENNIT_KERNEL(kHelperThreads, 1) kda_hopper_chain(SENNIT_PARAMS(ChainParams) p) {
  ChainShared& shared = shared_memory<ChainShared>();
  const Segment first = p.cuts[blockIdx.x / p.heads];
  if (first.piece != 0 || first.pieces < 3) return;
  const int thread = threadIdx.x, row = thread % kHeadSize, half = thread / kHeadSize * 2;
  const auto offset = [&](int step) {
    const int piece = p.backward ? first.pieces - 1 - step : step;
    return (int64_t(first.cut + piece) * p.heads + blockIdx.x % p.heads) * kStateSize;
  };
  const auto own = [&](int step) {
    return reinterpret_cast<Quad*>(p.boundaries + offset(step) + row * kHeadSize + blockIdx.y * kChainColumns) + half;
  };

  Quad next[kQuads], sums[2] = {own(0)[0], own(0)[1]};
  const auto fetch = [&](int step) {
    const Quad* transition = reinterpret_cast<const Quad*>(p.transitions + offset(step));
#pragma unroll
    for (int i = 0; i < kQuads; ++i) next[i] = transition[i * kHelperThreads + thread];
  };
  fetch(1);
  for (int step = 1; step < first.pieces - 1; ++step) {
    for (int i = 0; i < 2; ++i) shared.state[row][half + i] = sums[i], sums[i] = own(step)[i];
#pragma unroll
    for (int i = 0; i < 4 * kQuads; ++i) {
      const int at = (i / 4 * kHelperThreads + thread) * 4 + i % 4;
      shared.transition[at / kHeadSize][at % kHeadSize] = next[i / 4].at[i % 4];
    }
    sync_block();
    if (step + 2 < first.pieces) fetch(step + 1);
    const float* weights = p.backward ? &shared.transition[0][row] : shared.transition[row];
    const int pitch = p.backward ? kHeadSize + 1 : 1;
#pragma unroll 4
    for (int k = 0; k < kHeadSize; ++k) {
      const float weight = weights[k * pitch];
      const Quad state[2] = {shared.state[k][half], shared.state[k][half + 1]};
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i / 4].at[i % 4] += weight * state[i / 4].at[i % 4];
    }
    for (int i = 0; i < 2; ++i) own(step)[i] = sums[i];
    sync_block();
  }
}

}  // namespace sennit::delta_rule::hopper
