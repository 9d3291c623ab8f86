// The products of a decode step, for any GPU in bf16 or fp16.
#include "decoder/product/few.cuh"
#include "decoder/product/rows.cuh"

namespace sennit::decoder {

SENNIT_KERNEL(kFewThreads, 2) decoder_few_1(SENNIT_PARAMS(FewParams) p) {
  multiply_few<InTurn, 1, false>(p, half_dtype(p.product.input.dtype));
}

SENNIT_KERNEL(kFewThreads, 2) decoder_few_2(SENNIT_PARAMS(FewParams) p) {
  multiply_few<InTurn, 2, false>(p, half_dtype(p.product.input.dtype));
}

SENNIT_KERNEL(kFewThreads, 2) decoder_few_4(SENNIT_PARAMS(FewParams) p) {
  multiply_few<InTurn, 4, false>(p, half_dtype(p.product.input.dtype));
}

SENNIT_KERNEL(kShrinkThreads, 2) decoder_shrink(SENNIT_PARAMS(ShrinkParams) p) { shrink<InTurn>(p, p.input.dtype); }

SENNIT_KERNEL(kSettleThreads, 1) decoder_settle(SENNIT_PARAMS(SettleParams) p) {
  settle<InTurn>(p, half_dtype(p.dtype));
}

// For the products that cuBLASLt makes. Block (token, part) takes kRowThreads columns.
SENNIT_KERNEL(kRowThreads, 1) decoder_adjust(SENNIT_PARAMS(AdjustParams) p) {
  const int column = blockIdx.y * kRowThreads + threadIdx.x;
  if (column >= p.columns) return;
  const int64_t index = int64_t{blockIdx.x} * p.columns + column;
  const float sum = load_float(p.out, index, p.dtype) + load_or_zero(p.bias, column);
  store_float(p.out, index, p.dtype, p.term ? fmaf(load_float(p.term, index, p.dtype), p.scale, sum) : sum);
}

// Block (row, part) takes kRowThreads columns.
SENNIT_KERNEL(kRowThreads, 1) decoder_pad(SENNIT_PARAMS(PadParams) p) {
  const int64_t row = blockIdx.x, column = blockIdx.y * kRowThreads + threadIdx.x;
  const bool inside = row < p.rows && column < p.columns;
  const float value = inside ? load_float(p.matrix.data, row * p.columns + column, p.matrix.dtype) * p.scale : 0.0f;
  if (column < p.width) store_float(p.out, row * p.width + column, p.dtype, value);
}

}  // namespace sennit::decoder
