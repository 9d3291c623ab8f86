// A dense product with one order of summation, for any GPU. A block makes one tile.
//   out = x weight^T + low adapter^T + bias
#include "experts/job.cuh"
#include "experts/portable/sums.cuh"

namespace sennit::experts::portable {
namespace {

template <class Sums>
SENNIT_DEVICE void multiply(const LinearParams& p, Sums sums) {
  GroupedProduct tiling = {};
  tiling.column_tiles = (p.columns + kProductColumns - 1) / kProductColumns;
  const Job job = tile_of_rows(tiling, 0, 0, p.rows, blockIdx.x);
  Windows w = {{}, {}, {nullptr, job.first, job.rows, p.columns, p.out.pitch}, 0, job.across * kProductColumns, 0};
#pragma unroll 1
  for (int which = 0; which < 2; ++which) {
    const LinearTerm& term = p.terms[which];
    if (term.depth == 0) continue;
    w.a = {nullptr, job.first, job.rows, term.depth, term.a.pitch};
    w.b = {nullptr, 0, p.columns, term.depth, term.b.pitch}, w.depth = term.depth;
    sums.add(w, term.a.array, term.b.array);
    sync_block();
  }
  // Through shared memory the stores would be wider, but they are few beside the products.
  sums.each_pair(w, [&](int row, int column, float sum, float next) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int64_t at = w.out.locate(row, column + i);
      if (at < 0) continue;
      float value = i ? next : sum;
      if (p.bias) value += p.bias[column + i];
      const DenseArray& out = p.out.array;
      store_float(out.data, at, out.dtype == kFloat32 ? kFloat32 : out.dtype == kFloat16 ? kFloat16 : kBFloat16, value);
    }
  });
}

}  // namespace

SENNIT_KERNEL(kProductThreads, 2) linear_portable_bf16(SENNIT_PARAMS(LinearParams) p) {
  multiply(p, TensorSums<kBFloat16, kByTransposed>{});
}

SENNIT_KERNEL(kProductThreads, 2) linear_portable_fp16(SENNIT_PARAMS(LinearParams) p) {
  multiply(p, TensorSums<kFloat16, kByTransposed>{});
}

SENNIT_KERNEL(kProductThreads, 2) linear_portable_any(SENNIT_PARAMS(LinearParams) p) {
  multiply(p, ScalarSums{kByTransposed});
}

}  // namespace sennit::experts::portable
