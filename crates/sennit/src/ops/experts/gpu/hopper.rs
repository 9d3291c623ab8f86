//! Launches a product on Hopper.

use super::{Pass, Product};
use crate::device::{Kernel, Launch, Swizzle, TensorMap, TensorMapSpec};
use crate::kernels::experts::hopper::{GROUPED_BYTES, GROUPED_THREADS, GroupedParams, TILE_COLUMNS};
use crate::kernels::experts::{GATHER_A, GroupedProduct, TILE_ROWS};
use crate::ops::experts::problem::UNIT;
use crate::{DType, DevicePtr, Result, Stream, kernels as k};

const COLUMNS: usize = TILE_COLUMNS as usize;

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
    let (dtype, experts, rows, inner) = (problem.dtype, problem.experts, problem.rows(), problem.inner);
    let (a_width, out_width, halves) =
        (product.a_width as usize, product.out_width as usize, problem.up_rows() / inner);
    // Pitches count elements, and a box has `height` rows of `depth` halves.
    let map = |base, sizes, pitches: [usize; 3], [height, depth]: [usize; 2]| -> Result<TensorMap> {
        let (stride_bytes, box_sizes) = (pitches.map(|pitch| pitch * dtype.size()), [64, height, depth, 1]);
        stream.tensor_map(&TensorMapSpec { dtype, base, sizes, stride_bytes, box_sizes, swizzle: Swizzle::Bytes128 })
    };
    let sorted = |base, width, height| map(base, [width, rows, 1, 1], [width; 3], [height, 1]);
    let projected = |base, tile| map(base, [inner, rows, halves, 1], [halves * inner, inner, inner], tile);
    let weight = |base, [height, width, halves]: [usize; 3], tile| {
        map(base, [width, height, halves, experts], [width, height * width, halves * height * width], tile)
    };

    let mut p = GroupedParams { product, unit, tickets, ..GroupedParams::default() };
    if product.gather != GATHER_A {
        p.a = sorted(product.a, a_width, 64)?;
    }
    p.b = match which {
        Product::Up => weight(product.b, [inner, a_width, halves], [COLUMNS / halves, halves])?,
        Product::Down => weight(product.b, [out_width, a_width, 1], [COLUMNS, 1])?,
        Product::DownBackward | Product::UpBackward => weight(product.b, [a_width, out_width, 1], [64, 1])?,
        Product::DownGradient => sorted(product.b, out_width, 64)?,
        Product::UpGradient => TensorMap::default(),
    };
    p.out = match which {
        Product::Up => sorted(product.out, inner, UNIT)?,
        Product::DownGradient | Product::UpGradient => weight(product.out, [a_width, out_width, 1], [UNIT, 1])?,
        _ => sorted(product.out, out_width, UNIT)?,
    };
    if which == Product::Up && unit.projected != DevicePtr::NULL {
        p.projected = projected(unit.projected, [UNIT, 1])?;
    } else if which == Product::DownBackward {
        p.projected = projected(unit.d_projected, [UNIT, 1])?;
        p.saved = projected(unit.projected, [TILE_ROWS as usize, halves])?;
    }

    let column_tiles = out_width.div_ceil(COLUMNS);
    p.product.column_tiles = column_tiles as i32;
    let multiprocessors = stream.properties().map_or(1, |device| device.multiprocessors);
    let blocks = multiprocessors.min(pass.row_tiles(&product) * column_tiles);
    let launch = Launch::linear(blocks, GROUPED_THREADS as usize, GROUPED_BYTES as usize);
    // SAFETY: the caller's promises. The maps bound every box, and a gathered row is one that the sort checked.
    unsafe { stream.launch(kernel(which, dtype), launch, &p) }
}
