//! The launch of the product for up to a few hundred tokens.

use super::fused::tiles;
use crate::decoder::{Linear, Pass};
use crate::device::{Launch, Swizzle, TensorMapSpec};
use crate::kernels::decoder::product::*;
use crate::kernels::{DECODER_HOPPER_MANY_64, DECODER_HOPPER_MANY_128};
use crate::{DevicePtr, Result};

/// How a product of the pass's tokens is cut into blocks.
struct Tiling {
    /// The warpgroups of a block.
    groups: usize,
    token_tiles: usize,
    /// Of the weights, in a block.
    rows: usize,
}

impl Tiling {
    fn new(pass: &Pass<'_>, all_rows: usize) -> Self {
        let multiprocessors = pass.stream.properties().map_or(1, |gpu| gpu.multiprocessors);
        let groups = pass.tokens.div_ceil(GROUP_TOKENS as usize).min(MOST_GROUPS as usize);
        let token_tiles = pass.tokens.div_ceil(groups * GROUP_TOKENS as usize);
        // A product that cannot be split needs more tiles.
        let is_sparse = pass.is_invariant() && all_rows / 64 * token_tiles <= multiprocessors;
        let is_wide = groups > 1 && !is_sparse || all_rows / 128 >= 2 * multiprocessors;
        Self { groups, token_tiles, rows: if is_wide { 128 } else { 64 } }
    }
}

/// The blocks of a product with this many rows, if it is not split.
pub(super) fn blocks(pass: &Pass<'_>, rows: usize) -> usize {
    let tiling = Tiling::new(pass, rows);
    rows.div_ceil(tiling.rows) * tiling.token_tiles
}

/// # Safety
/// The promises of [`crate::decoder::pass`], for what `product` describes.
pub(super) unsafe fn launch(
    pass: &mut Pass<'_>,
    product: Product,
    linears: &[&Linear<'_>],
    splits: usize,
) -> Result<()> {
    let Tiling { groups, token_tiles, rows } = Tiling::new(pass, linears.iter().map(|linear| linear.rows()).sum());
    let (columns, steps) = (product.input.columns as usize, product.split_steps as usize);
    let stage_bytes = (rows + groups * GROUP_TOKENS as usize) * 2 * STEP_COLUMNS as usize;
    // With one warpgroup, a block leaves room for one of the next kernel.
    let stages = ((if groups > 1 { 200 } else { 100 } << 10) / stage_bytes).min(steps).clamp(2, MOST_STAGES as usize);
    let mut params = ManyParams { product, stages: stages as i32, ..ManyParams::default() };
    if pass.is_real() {
        let map = |base: DevicePtr, rows: usize, pitch: usize, box_rows: i32| {
            pass.stream.tensor_map(&TensorMapSpec {
                dtype: pass.dtype,
                base,
                sizes: [columns, rows, 1, 1],
                stride_bytes: [pitch * pass.dtype.size(), 16, 16],
                box_sizes: [STEP_COLUMNS as usize, box_rows as usize, 1, 1],
                swizzle: Swizzle::Bytes128,
            })
        };
        params.x = map(product.input.x, pass.tokens, product.input.pitch as usize, GROUP_TOKENS)?;
        for (place, linear) in params.weights.iter_mut().zip(linears) {
            *place = map(linear.weight.ptr(), linear.rows(), columns, BOX_ROWS)?;
        }
    }
    let launch = Launch {
        grid: [tiles(&product, linears, rows) * token_tiles, 1, splits],
        block: [128 * groups + 32, 1, 1],
        shared_bytes: MANY_HEADER_BYTES as usize + stages * stage_bytes,
    };
    let kernel = if rows == 64 { &DECODER_HOPPER_MANY_64 } else { &DECODER_HOPPER_MANY_128 };
    // SAFETY: the caller's promise, and the blocks are exactly the tiles.
    unsafe { pass.launch([kernel; 2], launch, &params) }
}
