//! Launches the kernels of latent attention, which serve every GPU.
//!
//! The unsafe functions ask for the promises of [`crate::decoder::pass`].

use super::{Attending, Term};
use crate::decoder::{Pass, batch};
use crate::device::Launch;
use crate::kernels::decoder::latent::*;
use crate::kernels::{DECODER_HEAD_PRODUCT, DECODER_LATENT, DECODER_LATENT_MERGE};
use crate::ops::params::token_rows;
use crate::tensor::RawView;
use crate::{DType, Error, Result, TensorSpec};

const BLOCK: [usize; 3] = [LATENT_THREADS as usize, 1, 1];
const MOST_SPLITS: usize = 32;

/// The bytes of a tile in shared memory.
fn tile_bytes(rows: i32, width: usize, dtype: DType) -> usize {
    rows as usize * (width.next_multiple_of(32) * dtype.size() + 16)
}

pub(super) unsafe fn multiply(pass: &Pass<'_>, terms: &[Term], scale: f32, out: RawView) -> Result<()> {
    let describe = |view: RawView| {
        let [head_stride, row_stride, column_stride] = [0, 1, 2].map(|axis| view.strides()[axis]);
        HeadMatrices { data: view.ptr, head_stride, row_stride, column_stride, dtype: view.dtype().tag() }
    };
    let [tokens, heads, rows] = [0, 1, 2].map(|axis| out.shape()[axis]);
    let mut params = HeadProductParams {
        terms: Default::default(),
        out: out.ptr,
        scale,
        tokens: tokens as i32,
        rows: rows as i32,
        dtype: pass.dtype.tag(),
    };
    for (place, &Term { x, weight }) in params.terms.iter_mut().zip(terms) {
        *place = HeadTerm { x: describe(x), weight: describe(weight), depth: x.shape()[2] as i32 };
    }
    let grid = [tokens.div_ceil(PRODUCT_TOKENS as usize), rows.div_ceil(PRODUCT_ROWS as usize), heads];
    let shared_bytes = tile_bytes(PRODUCT_TOKENS + PRODUCT_ROWS, PRODUCT_DEPTH as usize, pass.dtype);
    // SAFETY: the caller's promises, and the kernel stays within the tokens, rows and depths.
    unsafe { pass.launch_in_turn(&DECODER_HEAD_PRODUCT, Launch { grid, block: BLOCK, shared_bytes }, &params) }
}

pub(super) unsafe fn attend(pass: &mut Pass<'_>, &Attending { queries, keys, scale, out }: &Attending) -> Result<()> {
    let gpu = pass.stream.properties().expect("the route is a GPU's");
    let [tokens, heads, rank] = [0, 1, 2].map(|axis| out.shape()[axis]);
    let (width, groups) = (rank + queries[1].shape()[2], heads.div_ceil(LATENT_HEADS as usize));
    let scores = (LATENT_HEADS * SCORE_PITCH) as usize * size_of::<f32>();
    let shared_bytes = tile_bytes(LATENT_HEADS + LATENT_KEYS, width, pass.dtype) + scores;
    if shared_bytes > gpu.shared_memory_per_block {
        let message = format!("latent keys of {width} features in {} do not fit this GPU's shared memory", pass.dtype);
        return Err(Error::NotImplemented(message));
    }
    let most = pass.batch.capacity.div_ceil(LATENT_KEYS as usize).min(MOST_SPLITS);
    let splits = (3 * gpu.multiprocessors / (tokens * groups)).clamp(1, most);
    // As much for any number of tokens, so that a smaller pass never needs more.
    let count = (3 * gpu.multiprocessors * LATENT_HEADS as usize).min(tokens * heads * MOST_SPLITS);
    let [parts, sizes] = [rank, 1].map(|width| pass.take(TensorSpec::of(DType::F32, &[count, width])));
    if !pass.is_real() {
        return Ok(());
    }
    let params = LatentParams {
        rows: pass.batch.describe(),
        queries: queries.map(|view| token_rows(&view.with_unit_dimension(0))),
        keys: keys.map(|pool| token_rows(&pool)),
        faults: pass.stream.fault_site(pass.choice.op, batch::explain)?,
        out: out.ptr,
        parts: parts.ptr,
        sizes: sizes.ptr,
        scale,
        heads: heads as i32,
        rank: rank as i32,
        width: width as i32,
        splits: splits as i32,
        dtype: pass.dtype.tag(),
    };
    // SAFETY: the caller's promises. The lengths are checked, and the kernel follows no page outside the pools.
    unsafe {
        pass.launch_in_turn(
            &DECODER_LATENT,
            Launch { grid: [tokens, groups, splits], block: BLOCK, shared_bytes },
            &params,
        )?;
        if splits > 1 {
            pass.launch_in_turn(&DECODER_LATENT_MERGE, Launch::linear(tokens * heads, BLOCK[0], 0), &params)?;
        }
    }
    Ok(())
}
