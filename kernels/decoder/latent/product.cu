// Multiplies each head's rows by a matrix of its own, with any strides and dtypes. A block owns 16 tokens of one head
// and 32 columns of the result. Its operands are rounded to the result's dtype on their way to shared memory.
#include "decoder/latent/params.cuh"
#include "decoder/latent/tile.cuh"

namespace sennit::decoder::latent {

// Copies the rows from `first` on, with zeros past `rows` and `depth`. Lanes run along the axis that is dense.
template <int Count>
SENNIT_DEVICE void fill(const Rows& tile, const HeadMatrices& from, int first, int rows, int column, int depth) {
  constexpr int kEach = Count * kProductDepth / kLatentThreads;
  const bool by_rows = from.column_stride == 1;
  const int row = by_rows ? 0 : threadIdx.x % Count, down = by_rows ? 1 : 0;
  const int own = by_rows ? threadIdx.x : threadIdx.x / Count, across = by_rows ? 0 : kLatentThreads / Count;
  const int64_t start =
      blockIdx.z * from.head_stride + (first + row) * from.row_stride + (column + own) * from.column_stride;
  const int64_t step = down * from.row_stride + across * from.column_stride;
  const auto is_inside = [&](int i) { return first + row + i * down < rows && column + own + i * across < depth; };
  uint32_t bits[kEach];
  if (from.dtype == kFloat32) {
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      bits[i] = is_inside(i) ? static_cast<const uint32_t*>(from.data)[start + i * step] : 0;
  } else {
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      bits[i] = is_inside(i) ? static_cast<const uint16_t*>(from.data)[start + i * step] : 0;
  }
  if (from.dtype == tile.dtype && from.dtype != kFloat32) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) *reinterpret_cast<uint16_t*>(tile.at(row + i * down, own + i * across)) = bits[i];
    return;
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const float value = from.dtype == kFloat32    ? bits_float(bits[i])
                        : from.dtype == kBFloat16 ? low_bf16(bits[i])
                                                  : low_fp16(bits[i]);
    store_float(tile.at(row + i * down, own + i * across), 0, tile.dtype, value);
  }
}

SENNIT_KERNEL(kLatentThreads, 4) decoder_head_product(SENNIT_PARAMS(HeadProductParams) p) {
  static_assert(kProductDepth == kLatentThreads);
  const Rows x = {&shared_memory<uint8_t>(), kProductDepth, p.dtype}, weight = x.from(kProductTokens);
  const int token = blockIdx.x * kProductTokens, row = blockIdx.y * kProductRows, warp_row = threadIdx.x / 32 * 8;
  float sums[4] = {};
#pragma unroll 1
  for (int index = 0; index < 2; ++index) {
    const HeadTerm& term = p.terms[index];
#pragma unroll 1
    for (int column = 0; column < term.depth; column += kProductDepth) {
      fill<kProductRows>(weight, term.weight, row, p.rows, column, term.depth);
      fill<kProductTokens>(x, term.x, token, p.tokens, column, term.depth);
      sync_block();
      add_product(sums, x, weight.from(warp_row));
      sync_block();
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int own_token = token + sum_row(i), own_row = row + warp_row + sum_column(i);
    if (own_token >= p.tokens || own_row >= p.rows) continue;
    store_float(p.out, (int64_t{own_token} * gridDim.z + blockIdx.z) * p.rows + own_row, p.dtype, p.scale * sums[i]);
  }
}

}  // namespace sennit::decoder::latent
