//! What our own products share: which of them serves a call, their parameters, and the small kernels around them.
//!
//! The unsafe functions ask for the promises of [`crate::decoder::pass`].

use super::{Finish, Residual, chain, few, many};
use crate::decoder::{Linear, Norm, Pass};
use crate::device::Launch;
use crate::kernels::decoder::RUN;
use crate::kernels::decoder::product::*;
use crate::kernels::{DECODER_HOPPER_SETTLE, DECODER_HOPPER_SHRINK, DECODER_SETTLE, DECODER_SHRINK};
use crate::ops::params::dense_array;
use crate::tensor::RawView;
use crate::{DType, DevicePtr, Result, Route, TensorSpec};

/// Past this, cuBLASLt's larger tiles win.
const MOST_TOKENS: usize = 256;
/// So they do with a head of so many rows, if the tokens need several tiles.
const HEAD_ROWS: usize = 32 << 10;
/// The kernels count the bytes of a few rows in 32 bits.
const LONGEST_PITCH: i64 = 1 << 24;
const WIDEST_SETTLED: usize = (4 * SETTLE_THREADS * MOST_QUADS) as usize;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kernels {
    Few,
    Many,
}

impl Kernels {
    /// For a pass's dtype and tokens.
    pub fn of_pass(pass: &Pass<'_>) -> Option<Self> {
        match pass.route {
            _ if pass.route == Route::Cpu || pass.dtype == DType::F32 => None,
            _ if pass.tokens <= FEW_TOKENS as usize && !pass.is_invariant() => Some(Self::Few),
            Route::Hopper if pass.tokens <= MOST_TOKENS => Some(Self::Many),
            _ => None,
        }
    }

    pub fn of(pass: &Pass<'_>, x: &RawView, linears: &[&Linear<'_>], outs: &[RawView]) -> Option<Self> {
        let mut adapters = linears.iter().flat_map(|linear| &linear.lora);
        let has_ranks = adapters.all(|lora| lora.rank().is_multiple_of(4));
        let has_pairs =
            linears.iter().all(|linear| linear.rows().is_multiple_of(2) && linear.weight.dtype() == pass.dtype)
                && outs.iter().all(|out| out.ptr.is_aligned_to(4));
        Self::of_pass(pass).filter(|_| has_runs(x) && has_ranks && has_pairs && !is_large_head(pass, linears))
    }
}

pub(super) fn is_large_head(pass: &Pass<'_>, linears: &[&Linear<'_>]) -> bool {
    pass.tokens > (MOST_GROUPS * GROUP_TOKENS) as usize && linears[0].rows() >= HEAD_ROWS
}

pub(super) fn has_runs(x: &RawView) -> bool {
    x.ptr.is_aligned_to(16)
        && x.strides()[0] <= LONGEST_PITCH
        && [x.shape()[1], x.strides()[0] as usize].iter().all(|size| size.is_multiple_of(RUN as usize))
}

pub(super) fn can_settle(pass: &Pass<'_>, x: &RawView) -> bool {
    Kernels::of_pass(pass).is_some() && has_runs(x) && is_settled_width(x.shape()[1])
}

fn is_settled_width(width: usize) -> bool {
    width <= WIDEST_SETTLED && width.is_multiple_of(RUN as usize)
}

/// Adds the parts to x, and writes its norm if there is one.
pub(super) unsafe fn settle(
    pass: &mut Pass<'_>,
    Residual { x, parts, splits }: Residual,
    norm: Option<(&Norm<'_>, RawView)>,
) -> Result<()> {
    let (columns, (norm, out)) = (x.shape()[1], norm.unzip());
    let params = SettleParams {
        x: x.ptr,
        pitch: x.strides()[0],
        parts: parts.ptr,
        norm: Norm::describe(norm),
        out: RawView::ptr_or_null(&out),
        splits: splits as i32,
        columns: columns as i32,
        dtype: pass.dtype.tag(),
    };
    if pass.is_invariant() {
        // SAFETY: the caller's promise.
        return unsafe { chain::renorm(pass, params) };
    }
    let threads = (columns / 4).next_multiple_of(32).min(SETTLE_THREADS as usize);
    let launch = Launch::linear(pass.tokens, threads, 32 * size_of::<f32>());
    // SAFETY: the caller's promise.
    unsafe { pass.launch([&DECODER_SETTLE, &DECODER_HOPPER_SETTLE], launch, &params) }
}

/// The parameters of a product, but for the first halves of its adapters.
pub(super) fn product(
    pass: &Pass<'_>,
    x: RawView,
    norm: Option<&Norm<'_>>,
    linears: &[&Linear<'_>],
    outs: &[RawView],
    (finish, splits): (Finish, usize),
) -> Product {
    let (tokens, columns) = (pass.tokens, x.shape()[1]);
    let input = ProductInput {
        x: x.ptr,
        pitch: x.strides()[0],
        norm: Norm::describe(norm),
        tokens: tokens as i32,
        columns: columns as i32,
        dtype: pass.dtype.tag(),
    };
    let split_steps = columns.div_ceil(STEP_COLUMNS as usize).div_ceil(splits) as i32;
    let mut product = Product { input, finish: finish as i32, split_steps, ..Product::default() };
    for (index, linear) in linears.iter().enumerate() {
        let rank = linear.lora.map_or(0, |lora| lora.rank());
        product.siblings[index] = Sibling {
            weight: linear.weight.ptr(),
            out: outs.get(index).map_or(DevicePtr::NULL, |out| out.ptr),
            bias: dense_array(&linear.bias.map(|bias| bias.raw)),
            expander: dense_array(&linear.lora.map(|lora| lora.b.raw)),
            rows: linear.rows() as i32,
            rank: rank as i32,
            first_rank: product.ranks,
            scale: linear.lora.map_or(0.0, |lora| lora.scale),
        };
        product.ranks += rank.next_multiple_of(UNIT_ROWS as usize) as i32;
    }
    product
}

/// Queues the first halves of a product's adapters, if it has any.
pub(super) unsafe fn shrink(pass: &mut Pass<'_>, product: Product, linears: &[&Linear<'_>]) -> Result<Product> {
    let (input, tokens, ranks) = (product.input, pass.tokens, product.ranks as usize);
    if ranks == 0 {
        return Ok(product);
    }
    let (mut shrink, columns) = (ShrinkParams { input, ..ShrinkParams::default() }, input.columns as usize);
    for ((adapter, linear), sibling) in shrink.adapters.iter_mut().zip(linears).zip(&product.siblings) {
        *adapter = Shrinker { weight: dense_array(&linear.lora.map(|lora| lora.a.raw)), rank: sibling.rank };
    }
    let parts = columns.div_ceil(SHRINK_COLUMNS as usize);
    (shrink.shrunk, shrink.ranks) = (pass.take(TensorSpec::of(DType::F32, &[parts, tokens, ranks])).ptr, ranks as i32);
    let launch = Launch {
        grid: [ranks / UNIT_ROWS as usize, parts, tokens.div_ceil(FEW_TOKENS as usize)],
        block: [SHRINK_THREADS as usize, 1, 1],
        shared_bytes: (SHRINK_THREADS / 32 * FEW_TOKENS * UNIT_ROWS) as usize * size_of::<f32>(),
    };
    // SAFETY: the caller's promise.
    unsafe { pass.launch([&DECODER_SHRINK, &DECODER_HOPPER_SHRINK], launch, &shrink) }?;
    Ok(Product { shrunk: shrink.shrunk, parts: parts as i32, ..product })
}

/// The blocks that own `rows` rows each.
pub(super) fn tiles(product: &Product, linears: &[&Linear<'_>], rows: usize) -> usize {
    match product.finish {
        FINISH_GATED => linears[0].rows().div_ceil(rows / 2),
        _ => linears.iter().map(|linear| linear.rows().div_ceil(rows)).sum(),
    }
}

/// The most parts in which a product waits to join a residual stream of this width. With none, it joins at once.
pub(super) fn most_splits(pass: &Pass<'_>, width: usize) -> usize {
    let multiprocessors = pass.stream.properties().map_or(1, |gpu| gpu.multiprocessors);
    let blocks = width.div_ceil(few::MOST_ROWS);
    let splits = match Kernels::of_pass(pass).filter(|_| is_settled_width(width)) {
        Some(_) if pass.is_invariant() => return chain::is_large(pass, width).into(),
        Some(Kernels::Many) => multiprocessors / many::blocks(pass, width),
        // Unsplit, a narrow product has tiles so small that they load more of the tokens than of the weights.
        Some(Kernels::Few) if 2 * blocks <= multiprocessors && pass.tokens > 1 => multiprocessors / blocks,
        Some(Kernels::Few) if pass.tokens > NORMED_TOKENS as usize => 2 * multiprocessors / blocks,
        _ => return 0,
    };
    splits.clamp(1, MOST_SPLITS as usize)
}

/// Up to `most` parts, none of which is empty.
pub(super) fn splits(linear: &Linear<'_>, most: usize) -> usize {
    let steps = linear.weight.shape()[1].div_ceil(STEP_COLUMNS as usize);
    steps.div_ceil(steps.div_ceil(most))
}
