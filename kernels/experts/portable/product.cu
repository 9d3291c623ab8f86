// The grouped products for any GPU. A block makes one tile.
#include "experts/job.cuh"
#include "experts/portable/sums.cuh"
#include "experts/unit.cuh"

namespace sennit::experts::portable {
namespace {

SENNIT_DEVICE Windows windows_of(const GroupedProduct& p, int form, const Job& job) {
  const auto sorted = [&](int gather, int width) {
    return Window{p.gather == gather ? p.schedule.tokens : nullptr, job.first, job.rows, width, width};
  };
  const auto own = [&](int rows, int width) { return Window{nullptr, int64_t{job.expert} * rows, rows, width, width}; };
  const Window a = sorted(kGatherA, p.a_width);
  const int left = job.across * kProductColumns;
  if (form == kOverRows)
    return {a, sorted(kGatherB, p.out_width), own(p.a_width, p.out_width), job.top, left, job.rows};
  const Window b = form == kByPlain ? own(p.a_width, p.out_width) : own(p.out_width, p.a_width);
  return {a, b, {nullptr, job.first, job.rows, p.out_width, p.out_width}, 0, left, p.a_width};
}

// store(window, row, column, sum, the next column's sum)
template <class Sums, class Store>
SENNIT_DEVICE void multiply(const GroupedProduct& p, int form, Sums sums, Store store) {
  const Job job = find_job(p, form, blockIdx.x);
  if (job.rows < 0) return;
  const Windows w = windows_of(p, form, job);
  sums.add(w, {const_cast<void*>(p.a), p.dtype}, {const_cast<void*>(p.b), p.dtype});
  sums.each_pair(w, [&](int row, int column, float sum, float next) { store(w.out, row, column, sum, next); });
}

template <int DType>
SENNIT_DEVICE void tensor_product(const GroupedProduct& p) {
  const auto store = [&](const Window& out, int row, int column, float sum, float next) {
    const int64_t at = out.locate(row, column);
    if (at >= 0) static_cast<uint32_t*>(p.out)[at / 2] = pack_pair<DType>(sum, next);
  };
  if (p.form == kByTransposed) return multiply(p, kByTransposed, TensorSums<DType, kByTransposed>{}, store);
  if (p.form == kByPlain) return multiply(p, kByPlain, TensorSums<DType, kByPlain>{}, store);
  multiply(p, kOverRows, TensorSums<DType, kOverRows>{}, store);
}

}  // namespace

SENNIT_KERNEL(kProductThreads, 2) experts_portable_bf16(SENNIT_PARAMS(PortableProductParams) p) {
  tensor_product<kBFloat16>(p.product);
}

SENNIT_KERNEL(kProductThreads, 2) experts_portable_fp16(SENNIT_PARAMS(PortableProductParams) p) {
  tensor_product<kFloat16>(p.product);
}

SENNIT_KERNEL(kProductThreads, 2) experts_portable_any(SENNIT_PARAMS(PortableProductParams) params) {
  const GroupedProduct& p = params.product;
  multiply(p, p.form, ScalarSums{p.form}, [&](const Window& out, int row, int column, float sum, float next) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (const int64_t at = out.locate(row, column + i); at >= 0) store_float(p.out, at, p.dtype, i ? next : sum);
    }
  });
}

}  // namespace sennit::experts::portable
