//! The launches of the products and the norm whose sums have the training forward's order.
//!
//! The unsafe functions ask for the promises of [`crate::decoder::pass`].

use super::fused::{self, Kernels};
use super::{Finish, library, many};
use crate::decoder::{Linear, Norm, Pass};
use crate::device::{Launch, Swizzle, TensorMapSpec};
use crate::kernels::decoder::chain::*;
use crate::kernels::decoder::product::*;
use crate::kernels::{DECODER_HOPPER_CHAIN_8, DECODER_HOPPER_CHAIN_16, DECODER_HOPPER_RENORM};
use crate::ops::layer::team_in_pieces;
use crate::tensor::RawView;
use crate::{DType, DevicePtr, Result, TensorSpec, View};

const WARPS: usize = CHAIN_WARPS as usize;
const COLUMNS: usize = CHAIN_COLUMNS as usize;
const UNIT: usize = UNIT_ROWS as usize;
/// A block leaves room for one of the next kernel.
const SHARED_BYTES: usize = 110 << 10;
const STAGE_BYTES: usize = 16 << 10;
const WHOLE_X_BYTES: usize = 40 << 10;
/// A block with no more weights than this gets most of them before its input.
const EARLY_BYTES: usize = 128 << 10;
/// Past so many tokens and results, `many` is faster.
const MOST_TOKENS: usize = 32;
const MOST_RESULTS: usize = 150 << 10;

fn multiprocessors(pass: &Pass<'_>) -> usize {
    pass.stream.properties().map_or(1, |gpu| gpu.multiprocessors)
}

/// A block's rows and tokens.
#[derive(Clone, Copy)]
struct Tiling {
    rows: usize,
    tokens: usize,
}

impl Tiling {
    /// The one that gives the busiest multiprocessor the least to load.
    fn new(pass: &Pass<'_>, product: &Product, linears: &[&Linear<'_>]) -> Self {
        // With a few tokens, smaller blocks find room sooner beside the kernels before them.
        let rows: &[usize] = if pass.tokens <= UNIT { &[32, 16, 8] } else { &[64, 48, 32, 16, 8] };
        let all = rows.iter().flat_map(|&rows| [8, 16, 32, 64].map(|tokens| Self { rows, tokens }));
        let fits = |it: &Self| it.warps() <= WARPS && (it.rows > UNIT || product.finish != FINISH_GATED);
        let load =
            |it: &Self| it.blocks(pass, product, linears).div_ceil(multiprocessors(pass)) * (it.rows + it.tokens);
        all.filter(fits).min_by_key(load).expect("some tiling fits")
    }

    fn blocks(&self, pass: &Pass<'_>, product: &Product, linears: &[&Linear<'_>]) -> usize {
        fused::tiles(product, linears, self.rows) * pass.tokens.div_ceil(self.tokens)
    }

    /// Those that multiply.
    fn warps(&self) -> usize {
        self.rows.div_ceil(2 * UNIT) * self.tokens.div_ceil(16)
    }
}

/// Whether `many` is the better kernel for so many rows.
pub(super) fn is_large(pass: &Pass<'_>, rows: usize) -> bool {
    pass.tokens > MOST_TOKENS && pass.tokens * rows >= MOST_RESULTS
}

fn is_whole(x: &RawView) -> bool {
    x.shape()[0] <= UNIT && x.spec().bytes() <= WHOLE_X_BYTES
}

/// The warps that find the norm of x, if a block has them.
fn norm_warps(x: &RawView) -> Option<usize> {
    let warps = x.shape()[0] * team_in_pieces(x.shape()[1]).div_ceil(32);
    Some(warps).filter(|&warps| warps <= WARPS && is_whole(x))
}

pub(super) fn serves(pass: &Pass<'_>, x: &RawView, linears: &[&Linear<'_>]) -> bool {
    let has_pieces = |linear: &&Linear<'_>| {
        let adapter = linear.lora.is_none_or(|lora| lora.a.dtype() == pass.dtype && lora.rank().is_multiple_of(UNIT));
        adapter && linear.weight.dtype() == pass.dtype
    };
    Kernels::of_pass(pass).is_some()
        && fused::has_runs(x)
        && x.shape()[1].is_multiple_of(COLUMNS)
        && linears.iter().all(has_pieces)
}

/// [`Pass::multiply`] in batch-invariant mode. A plain result may be fp32.
pub(super) unsafe fn multiply(
    pass: &mut Pass<'_>,
    x: RawView,
    norm: Option<&Norm<'_>>,
    linears: &[&Linear<'_>],
    outs: &[RawView],
    finish: Finish,
) -> Result<()> {
    let (serves, rows) = (serves(pass, &x, linears), linears.iter().map(|linear| linear.rows()).sum());
    let is_adapted = linears.iter().any(|linear| linear.lora.is_some());
    let is_many = Kernels::of(pass, &x, linears, outs).is_some()
        && (serves || !is_adapted)
        && finish != Finish::Added
        && is_large(pass, rows);
    let is_chain = serves && !is_many && !fused::is_large_head(pass, linears);
    let folded = norm.filter(|_| is_chain && norm_warps(&x).is_some());
    let own = if outs[0].dtype() == DType::F32 { Finish::Parts } else { finish };
    // SAFETY: the caller's promises.
    unsafe {
        let x = pass.normed(x, norm.filter(|_| folded.is_none()))?;
        if !is_many && !is_chain {
            return library::multiply(pass, x, linears, outs, finish);
        }
        let mut product = fused::product(pass, x, folded, linears, outs, (own, 1));
        if is_adapted {
            let shrunk = pass.take(TensorSpec::of(DType::F32, &[pass.tokens, product.ranks as usize]));
            let adapters = Vec::from_iter(linears.iter().flat_map(|linear| linear.lora).map(|it| Linear::new(it.a)));
            let ranks =
                product.siblings.iter().filter(|it| it.rank > 0).map(|it| it.first_rank..it.first_rank + it.rank);
            let lows = Vec::from_iter(ranks.map(|own| shrunk.narrowed(1, own.start as usize..own.end as usize)));
            let adapters = Vec::from_iter(&adapters);
            let first = fused::product(pass, x, folded, &adapters, &lows, (Finish::Parts, 1));
            launch(pass, x, first, &adapters, Some(product.ranks))?;
            (product.shrunk, product.parts) = (shrunk.ptr, 1);
        }
        if is_many { many::launch(pass, product, linears, 1) } else { launch(pass, x, product, linears, None) }
    }
}

/// The results are dense unless they have a `pitch`.
unsafe fn launch(
    pass: &mut Pass<'_>,
    x: RawView,
    product: Product,
    linears: &[&Linear<'_>],
    pitch: Option<i32>,
) -> Result<()> {
    let (tiling @ Tiling { rows, tokens }, columns) = (Tiling::new(pass, &product, linears), x.shape()[1]);
    let x_bytes = if is_whole(&x) { x.spec().bytes().next_multiple_of(1024) } else { 0 };
    let group_bytes = (rows + if x_bytes == 0 { tokens } else { 0 }) * COLUMNS * pass.dtype.size();
    // With time to spare, a block keeps less in flight.
    let blocks = tiling.blocks(pass, &product, linears);
    let is_early =
        x_bytes > 0 && rows * columns * pass.dtype.size() <= EARLY_BYTES && blocks <= 2 * multiprocessors(pass);
    let (stage_bytes, ahead) = if is_early { (STAGE_BYTES / 2, 1) } else { (STAGE_BYTES, 2) };
    let groups = (stage_bytes / group_bytes).clamp(1, columns / COLUMNS);
    let (stage_bytes, before) = (groups * group_bytes, CHAIN_HEADER_BYTES as usize + x_bytes);
    let room = SHARED_BYTES - before;
    let stages = (room / stage_bytes).clamp(2, MOST_STAGES as usize).min(columns.div_ceil(groups * COLUMNS));
    let mut params = ChainProductParams {
        product,
        pitches: product.siblings.map(|sibling| pitch.unwrap_or(sibling.rows)),
        rows: rows as i32,
        row_warps: rows.div_ceil(2 * UNIT) as i32,
        tokens: tokens as i32,
        token_tiles: pass.tokens.div_ceil(tokens) as i32,
        groups: groups as i32,
        stages: stages as i32,
        stage_bytes: stage_bytes as i32,
        ahead,
        team: team_in_pieces(columns) as i32,
        x_bytes: x_bytes as i32,
        ..ChainProductParams::default()
    };
    if pass.is_real() {
        let step = STEP_COLUMNS as usize;
        let map = |matrix: View<'_>, box_rows: usize| {
            pass.stream.tensor_map(&TensorMapSpec {
                dtype: pass.dtype,
                base: matrix.ptr(),
                sizes: [step, matrix.shape()[0], columns / step, 1],
                stride_bytes: [matrix.strides()[0] as usize, step, 8].map(|stride| stride * pass.dtype.size()),
                box_sizes: [step, box_rows, groups * COLUMNS / step, 1],
                swizzle: Swizzle::Bytes128,
            })
        };
        params.x = map(View::new(x), tokens)?;
        for (place, linear) in params.weights.iter_mut().zip(linears) {
            *place = map(linear.weight, (rows / 2).max(UNIT))?;
        }
    }
    let kernel = if tokens == UNIT { &DECODER_HOPPER_CHAIN_8 } else { &DECODER_HOPPER_CHAIN_16 };
    let loaders = match product.input.norm.weight.data == DevicePtr::NULL {
        true => WARPS / 2 * usize::from(x_bytes > 0),
        false => norm_warps(&x).unwrap_or(WARPS),
    };
    let threads = 32 * (tiling.warps().max(loaders) + 1);
    let launch = Launch::linear(blocks, threads, before + stages * stage_bytes);
    // SAFETY: the caller's promises, and the blocks are exactly the tiles.
    unsafe { pass.launch([kernel; 2], launch, &params) }
}

/// Adds up to one part to the stream, and norms it as the public operation does.
pub(super) unsafe fn renorm(pass: &mut Pass<'_>, settle: SettleParams) -> Result<()> {
    let team = team_in_pieces(settle.columns as usize);
    let launch = Launch::linear(pass.tokens, team.next_multiple_of(32), 32 * size_of::<f32>());
    // SAFETY: the caller's promises.
    unsafe { pass.launch([&DECODER_HOPPER_RENORM; 2], launch, &RenormParams { settle, team: team as i32 }) }
}
