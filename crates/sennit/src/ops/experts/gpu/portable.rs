//! Launches a product on any GPU, and after it the unit in which it ends.

use super::{Pass, Product};
use crate::device::Launch;
use crate::kernels::experts::GroupedProduct;
use crate::kernels::experts::portable::{
    ExpertUnitParams, PRODUCT_COLUMNS, PRODUCT_THREADS, PortableProductParams, SCALAR_BYTES, TENSOR_BYTES, UNIT_THREADS,
};
use crate::kernels::{
    EXPERTS_PORTABLE_ANY, EXPERTS_PORTABLE_BF16, EXPERTS_PORTABLE_FP16, EXPERTS_UNIT, EXPERTS_UNIT_BACKWARD,
};
use crate::{DType, Result, Stream};

pub(super) unsafe fn multiply(stream: &Stream, pass: &Pass, which: Product, mut product: GroupedProduct) -> Result<()> {
    let (kernel, bytes) = match pass.problem.dtype {
        _ if !pass.problem.has_pieces() => (&EXPERTS_PORTABLE_ANY, SCALAR_BYTES),
        DType::BF16 => (&EXPERTS_PORTABLE_BF16, TENSOR_BYTES),
        _ => (&EXPERTS_PORTABLE_FP16, TENSOR_BYTES),
    };
    let column_tiles = (product.out_width as usize).div_ceil(PRODUCT_COLUMNS as usize);
    product.column_tiles = column_tiles as i32;
    if which == Product::Up {
        product.out = pass.unit.projected;
    }
    let launch = Launch::linear(pass.row_tiles(&product) * column_tiles, PRODUCT_THREADS as usize, bytes as usize);
    // SAFETY: the caller's promises, and a block stays within the rows that the schedule gives its tile.
    unsafe { stream.launch(kernel, launch, &PortableProductParams { product }) }?;

    let kernel = match which {
        Product::Up => &EXPERTS_UNIT,
        Product::DownBackward => &EXPERTS_UNIT_BACKWARD,
        _ => return Ok(()),
    };
    let params = ExpertUnitParams { schedule: product.schedule, unit: pass.unit, dtype: product.dtype };
    let threads = UNIT_THREADS as usize;
    // SAFETY: likewise, and a warp's row is one that the schedule uses.
    unsafe { stream.launch(kernel, Launch::linear(pass.problem.rows().div_ceil(threads / 32), threads, 0), &params) }
}
