//! The launch of the product for up to 16 tokens.

use super::fused::tiles;
use crate::Result;
use crate::decoder::pass::knob;
use crate::decoder::{Linear, Pass};
use crate::device::Launch;
use crate::kernels::decoder::product::*;
use crate::kernels::*;

/// # Safety
/// The promises of [`crate::decoder::pass`], for what `product` describes.
pub(super) unsafe fn launch(pass: &mut Pass<'_>, product: Product, linears: &[&Linear<'_>]) -> Result<()> {
    let gpu = pass.stream.properties().expect("the product is for a GPU");
    let rows: usize = linears.iter().map(|linear| linear.rows()).sum();
    let class = if rows > 100_000 {
        "H"
    } else if product.finish == FINISH_ADDED {
        "A"
    } else {
        "P"
    };
    let knob = |name: &str, default| knob(&format!("K_{name}{class}"), knob(&format!("K_{name}"), default));
    let fewest = 1 + usize::from(product.finish == FINISH_GATED);
    let filling = rows / (UNIT_ROWS as usize * gpu.multiprocessors * 3 / 4);
    let units = knob("U", 1 << filling.clamp(1, if pass.tokens > 4 { 8 } else { 4 }).ilog2()).max(fewest);
    let kernels = match units {
        1 => [&DECODER_FEW_1, &DECODER_HOPPER_FEW_1],
        2 => [&DECODER_FEW_2, &DECODER_HOPPER_FEW_2],
        4 => [&DECODER_FEW_4, &DECODER_HOPPER_FEW_4],
        _ => [&DECODER_FEW_8, &DECODER_HOPPER_FEW_8],
    };
    let (rows, steps) = (units * UNIT_ROWS as usize, product.split_steps as usize);
    let norm_rows = if product.input.norm.weight.data == crate::DevicePtr::NULL { 0 } else { 2 };
    let slot_bytes = (rows + pass.tokens + norm_rows) * 2 * STEP_COLUMNS as usize;
    let budget = (knob("S", 100) << 10).min(gpu.shared_memory_per_block);
    let warps = knob("W", if units == 8 { 4 } else { 8 }).min(steps);
    let depth = (budget / (warps * slot_bytes)).min(steps.div_ceil(warps)).clamp(1, MOST_DEPTH as usize);
    let params = FewParams { product, depth: depth as i32, slot_bytes: slot_bytes as i32, ahead: knob("L", 0) as i32 };
    let launch = Launch::linear(tiles(&product, linears, rows), 32 * warps, warps * depth * slot_bytes);
    // SAFETY: the caller's promise, and the blocks are exactly the tiles.
    unsafe { pass.launch(kernels, launch, &params) }
}
