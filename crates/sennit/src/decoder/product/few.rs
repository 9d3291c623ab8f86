//! The launch of the product for up to 16 tokens.

use super::fused::tiles;
use crate::decoder::{Linear, Pass};
use crate::device::Launch;
use crate::kernels::decoder::product::*;
use crate::kernels::*;
use crate::tensor::RawView;
use crate::{DevicePtr, Result, Route};

const MOST_UNITS: usize = 4;
pub(super) const MOST_ROWS: usize = MOST_UNITS * UNIT_ROWS as usize;
/// The factors of a wider norm would leave too little shared memory.
const WIDEST_NORM: usize = 8 << 10;
const WARPS: usize = FEW_THREADS as usize / 32;
/// A block leaves room for one of the next kernel.
const SHARED_BYTES: usize = 110 << 10;
/// But a split product has few blocks, each of which must keep much in flight.
const SPLIT_SHARED_BYTES: usize = 200 << 10;

pub(super) fn can_norm(x: &RawView) -> bool {
    x.shape()[0] <= NORMED_TOKENS as usize && x.shape()[1] <= WIDEST_NORM
}

/// # Safety
/// The promises of [`crate::decoder::pass`], for what `product` describes.
pub(super) unsafe fn launch(
    pass: &mut Pass<'_>,
    product: Product,
    linears: &[&Linear<'_>],
    splits: usize,
) -> Result<()> {
    let gpu = pass.stream.properties().expect("the product is for a GPU");
    let steps = (product.split_steps as usize).div_ceil(WARPS);
    let is_normed = product.input.norm.weight.data != DevicePtr::NULL;
    let factor_bytes = if is_normed { steps * STEP_FACTOR_BYTES as usize } else { 0 };
    let token_bytes = (pass.tokens * TOKEN_BYTES as usize).next_multiple_of(128);
    let slot_bytes = |units: usize| units * (UNIT_ROWS * STEP_COLUMNS) as usize * pass.dtype.size() + token_bytes;
    let budget = if product.finish == FINISH_PARTS { SPLIT_SHARED_BYTES } else { SHARED_BYTES };
    let room = budget.min(gpu.shared_memory_per_block) / WARPS - factor_bytes;

    // The largest tiles that leave most multiprocessors a block, and each warp two slots.
    let fewest = 1 + usize::from(product.finish == FINISH_GATED);
    let all_units = linears.iter().map(|linear| linear.rows()).sum::<usize>() * splits / UNIT_ROWS as usize;
    let serves =
        |&units: &usize| 4 * all_units >= 3 * units * gpu.multiprocessors && steps.min(2) * slot_bytes(units) <= room;
    let units = [MOST_UNITS, 2].into_iter().find(serves).unwrap_or(fewest);
    let [portable, ring, whole] = match units {
        1 => [&DECODER_FEW_1, &DECODER_HOPPER_FEW_1, &DECODER_HOPPER_WHOLE_1],
        2 => [&DECODER_FEW_2, &DECODER_HOPPER_FEW_2, &DECODER_HOPPER_WHOLE_2],
        _ => [&DECODER_FEW_4, &DECODER_HOPPER_FEW_4, &DECODER_HOPPER_WHOLE_4],
    };
    let (slot_bytes, tiles) = (slot_bytes(units), tiles(&product, linears, units * UNIT_ROWS as usize));
    let is_whole = steps * slot_bytes <= room && pass.route == Route::Hopper;
    let depth = if is_whole { steps } else { (room / slot_bytes).min(steps).clamp(1, MOST_DEPTH as usize) };
    let shared_bytes = WARPS * (depth * slot_bytes + factor_bytes);
    let params = FewParams {
        product,
        depth: depth as i32,
        slot_bytes: slot_bytes as i32,
        factors_at: (depth * slot_bytes) as i32,
        warp_bytes: (shared_bytes / WARPS) as i32,
        is_one_wave: tiles * splits <= gpu.multiprocessors * if shared_bytes <= SHARED_BYTES { 2 } else { 1 },
    };
    let launch = Launch { grid: [tiles, splits, 1], block: [FEW_THREADS as usize, 1, 1], shared_bytes };
    // SAFETY: the caller's promise, and the blocks are exactly the tiles and the splits.
    unsafe { pass.launch([portable, if is_whole { whole } else { ring }], launch, &params) }
}
