//! Describes each of the experts' products to the Hopper kernel.

use super::{Pass, Product};
use crate::device::Kernel;
use crate::kernels::experts::hopper::GroupedParams;
use crate::kernels::experts::{GATHER_A, GroupedProduct};
use crate::ops::experts::hopper::{Grouped, halves};
use crate::tensor::RawView;
use crate::{DType, DevicePtr, Result, Stream, TensorSpec, kernels as k};

fn kernel(which: Product, dtype: DType) -> &'static Kernel<GroupedParams> {
    let [bf16, fp16] = match which {
        Product::Up => [&k::EXPERTS_UP_BF16, &k::EXPERTS_UP_FP16],
        Product::Down => [&k::EXPERTS_DOWN_BF16, &k::EXPERTS_DOWN_FP16],
        Product::DownBackward => [&k::EXPERTS_DOWN_BACKWARD_BF16, &k::EXPERTS_DOWN_BACKWARD_FP16],
        Product::UpBackward => [&k::EXPERTS_UP_BACKWARD_BF16, &k::EXPERTS_UP_BACKWARD_FP16],
        Product::DownGradient => [&k::EXPERTS_DOWN_GRADIENT_BF16, &k::EXPERTS_DOWN_GRADIENT_FP16],
        Product::UpGradient => [&k::EXPERTS_UP_GRADIENT_BF16, &k::EXPERTS_UP_GRADIENT_FP16],
    };
    if dtype == DType::BF16 { bf16 } else { fp16 }
}

pub(super) unsafe fn multiply(
    stream: &Stream,
    pass: &Pass,
    which: Product,
    product: GroupedProduct,
    tickets: DevicePtr,
) -> Result<()> {
    let (problem, unit) = (&pass.problem, pass.unit);
    let (a_width, out_width) = (product.a_width as usize, product.out_width as usize);
    let dense = |ptr, shape: &[usize]| {
        (ptr != DevicePtr::NULL).then(|| RawView::dense(stream.device(), ptr, TensorSpec::of(problem.dtype, shape)))
    };
    let sorted = |ptr, width| dense(ptr, &[problem.rows(), width]);
    let weights = |ptr, height, width| dense(ptr, &[problem.experts, height, width]);
    let projections = |ptr| halves(sorted(ptr, problem.up_rows()), 1, unit.gated);

    let [b, b_up] = match which {
        Product::Up => halves(weights(product.b, out_width, a_width), 1, unit.gated),
        Product::Down => [weights(product.b, out_width, a_width), None],
        Product::DownBackward | Product::UpBackward => [weights(product.b, a_width, out_width), None],
        Product::DownGradient => [sorted(product.b, out_width), None],
        Product::UpGradient => [None; 2],
    };
    let out = match which {
        Product::Up => sorted(product.out, problem.inner),
        Product::DownGradient | Product::UpGradient => weights(product.out, a_width, out_width),
        _ => sorted(product.out, out_width),
    };
    let (written, saved) = match which {
        Product::Up => (projections(unit.projected), [None; 2]),
        Product::DownBackward => (projections(unit.d_projected), projections(unit.projected)),
        _ => Default::default(),
    };
    let a = if product.gather == GATHER_A { None } else { sorted(product.a, a_width) };
    let grouped = Grouped { terms: [[a, b, b_up], [None; 3]], out, written, saved, product, unit, tickets };
    // SAFETY: the caller's promises.
    unsafe { grouped.launch(stream, kernel(which, problem.dtype), pass.row_tiles(&product)) }
}
