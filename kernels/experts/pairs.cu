// From the sorted rows back to tokens and pairs. A pair without a row adds nothing, and a faulty one NaN.
#include "experts/params.cuh"
#include "faults/checks.cuh"

namespace sennit::experts {
namespace {

SENNIT_DEVICE float without_row(int place) { return place == kFaultyPlace ? kNaN : 0.0f; }

}  // namespace

// Sums each token's rows in the order of its pairs. A thread has one element, or a piece of eight of 16 bits.
SENNIT_KERNEL(kPairThreads, 3) experts_sum(SENNIT_PARAMS(PairSumParams) p) {
  const int64_t i = int64_t{blockIdx.x} * kPairThreads + threadIdx.x;
  if (i >= p.count) return;
  const int across = p.in_pieces ? p.width / 8 : p.width;
  const int64_t token = i / across;
  const int column = static_cast<int>(i - token * across);
  const int32_t* places = p.places + token * p.top_k;
  if (!p.in_pieces) {
    float sum = 0.0f;
    for (int k = 0; k < p.top_k; ++k)
      sum +=
          places[k] < 0 ? without_row(places[k]) : load_float(p.rows, int64_t{places[k]} * p.width + column, p.dtype);
    return store_float(p.out, i, p.dtype, sum);
  }

  constexpr int kAtOnce = 8;
  using Piece = Vector<uint32_t, 4>;
  const int dtype = p.dtype == kBFloat16 ? kBFloat16 : kFloat16;
  float sums[8] = {};
  for (int first = 0; first < p.top_k; first += kAtOnce) {
    int own[kAtOnce];
    Run<8> runs[kAtOnce];
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) own[k] = first + k < p.top_k ? places[first + k] : kNoPlace;
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      if (own[k] >= 0) runs[k].first = static_cast<const Piece*>(p.rows)[int64_t{own[k]} * across + column];
      if (own[k] == kFaultyPlace) runs[k].first = {{~0u, ~0u, ~0u, ~0u}};
    }
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      float values[8];
      runs[k].unpack(values, dtype);
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] += values[j];
    }
  }
  store_run(p.out, 8 * i, dtype, sums);
}

SENNIT_KERNEL(kPairThreads, 1) experts_scale_gradients(SENNIT_PARAMS(ScaleGradientParams) p) {
  const int pair = blockIdx.x * kPairThreads + threadIdx.x;
  if (pair >= p.pairs) return;
  const int place = p.places[pair];
  float sum = without_row(place);
  for (int part = 0; part < p.parts && place >= 0; ++part) sum += p.d_scales[int64_t{part} * p.rows + place];
  store_float(p.out.data, pair, p.out.dtype, sum);
}

// Zeroes the rows that the schedule left over.
SENNIT_KERNEL(kPairThreads, 1) experts_clear_unused(SENNIT_PARAMS(UnusedRowsParams) p) {
  for (int64_t row = *p.used + blockIdx.x; row < p.rows; row += gridDim.x) {
    for (int64_t i = threadIdx.x; i < p.pitch; i += kPairThreads) p.data[row * p.pitch + i] = 0;
  }
}

}  // namespace sennit::experts
