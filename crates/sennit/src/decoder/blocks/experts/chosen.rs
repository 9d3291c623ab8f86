//! The experts of a few tokens on a GPU, and the sum that ends a block of experts.
//!
//! The unsafe functions ask for the promises of [`crate::decoder::pass`].

use super::Experts;
use crate::decoder::Pass;
use crate::decoder::pass::knob;
use crate::device::Launch;
use crate::kernels::decoder::experts::*;
use crate::kernels::{DECODER_CHOSEN, DECODER_HOPPER_CHOSEN, DECODER_HOPPER_MIX, DECODER_MIX};
use crate::ops::cpu::math::sigmoid;
use crate::ops::params::dense_array;
use crate::tensor::{HostView, RawView};
use crate::{DType, DevicePtr, Result, Route, TensorSpec, View};

/// Beyond this many pairs of a token and an expert, sorting them first is faster.
const MOST_PAIRS: usize = 512;
/// A warp takes about this many columns of its rows.
const WARP_COLUMNS: usize = 256;
const WARPS: usize = CHOSEN_THREADS as usize / 32;

pub(super) fn fits(pass: &Pass<'_>, experts: &Experts<'_>) -> bool {
    let in_runs = experts.down.shape()[1..].iter().all(|size| size.is_multiple_of(8));
    pass.route != Route::Cpu
        && pass.dtype != DType::F32
        && in_runs
        && pass.tokens * experts.router.top_k <= knob("PAIRS", MOST_PAIRS)
}

/// Each chosen expert's result, `[T top_k, L]`.
pub(super) unsafe fn multiply(
    pass: &mut Pass<'_>,
    experts: &Experts<'_>,
    x: RawView,
    index: RawView,
) -> Result<RawView> {
    let activation = if experts.is_gated() { SWIGLU } else { SQUARED_RELU };
    // SAFETY: the caller's promises.
    unsafe {
        let active = product(pass, x, experts.up, index, activation)?;
        product(pass, active, experts.down, index, KEEP)
    }
}

/// x has a row for each token, or for each pair.
unsafe fn product(
    pass: &mut Pass<'_>,
    x: RawView,
    weight: View<'_>,
    index: RawView,
    activation: i32,
) -> Result<RawView> {
    let (pairs, [experts, all_rows, columns]) = (index.spec().elements(), [0, 1, 2].map(|axis| weight.shape()[axis]));
    let rows = if activation == SWIGLU { all_rows / 2 } else { all_rows };
    let splits = (columns / knob("COLUMNS", WARP_COLUMNS)).next_power_of_two().min(WARPS);
    let out = pass.take(TensorSpec::of(pass.dtype, &[pairs, rows]));
    let params = ChosenParams {
        x: x.ptr,
        weight: weight.ptr(),
        chosen: index.ptr,
        out: out.ptr,
        pairs: pairs as i32,
        pairs_per_row: (pairs / x.shape()[0]) as i32,
        experts: experts as i32,
        rows: rows as i32,
        columns: columns as i32,
        splits: splits as i32,
        activation,
        dtype: pass.dtype.tag(),
    };
    let grid = [all_rows.div_ceil(16 * WARPS / splits), pairs.min(experts), 1];
    let launch = Launch { grid, block: [CHOSEN_THREADS as usize, 1, 1], shared_bytes: CHOSEN_SHARED_BYTES as usize };
    // SAFETY: the caller's promises. The kernel follows no index outside the experts.
    unsafe { pass.launch([&DECODER_CHOSEN, &DECODER_HOPPER_CHOSEN], launch, &params) }.map(|()| out)
}

/// What the routed experts give: a row for each pair and its weight, or without weights their sum for each token.
pub(super) struct Mixture {
    pub parts: RawView,
    pub weights: Option<RawView>,
}

impl Mixture {
    pub fn whole(sum: RawView) -> Self {
        Self { parts: sum, weights: None }
    }

    pub unsafe fn sum(&self, pass: &mut Pass<'_>) -> Result<RawView> {
        if self.weights.is_none() {
            return Ok(self.parts);
        }
        let out = pass.rows(self.parts.shape()[1]);
        // SAFETY: the caller's promises.
        unsafe { self.launch(pass, MixParams { out: out.ptr, ..MixParams::default() }) }.map(|()| out)
    }

    /// Adds the sum and `sigmoid(gate) shared` to the residual stream.
    pub unsafe fn add(&self, pass: &mut Pass<'_>, shared: Option<RawView>, gate: Option<RawView>) -> Result<()> {
        // SAFETY: the caller's promises.
        let stream = unsafe { pass.settled() }?;
        if pass.route != Route::Cpu || !pass.is_real() {
            let [shared, shared_gate]: [DevicePtr; 2] = [shared, gate].map(|view| RawView::ptr_or_null(&view));
            let params =
                MixParams { shared, shared_gate, residual: stream.ptr, out: stream.ptr, ..MixParams::default() };
            // SAFETY: the caller's promises.
            return unsafe { self.launch(pass, params) };
        }
        // SAFETY: the caller's promises.
        let host = |view| unsafe { HostView::new(view) };
        let [mut sums, mut routed, mut own] = [0; 3].map(|_| vec![0.0; stream.shape()[1]]);
        for token in 0..pass.tokens {
            host(stream).row(&[token]).read(&mut sums);
            host(self.parts).row(&[token]).read(&mut routed);
            shared.inspect(|&shared| host(shared).row(&[token]).read(&mut own));
            let factor = gate.map_or(1.0, |gate| sigmoid(host(gate).flat().get(token)).0);
            sums.iter_mut().zip(routed.iter().zip(&own)).for_each(|(sum, (routed, own))| *sum += routed + factor * own);
            host(stream).row(&[token]).write(&sums);
        }
        Ok(())
    }

    unsafe fn launch(&self, pass: &mut Pass<'_>, rest: MixParams) -> Result<()> {
        let (width, threads) = (self.parts.shape()[1], MIX_THREADS as usize);
        let params = MixParams {
            parts: self.parts.ptr,
            weights: dense_array(&self.weights),
            count: (self.parts.shape()[0] / pass.tokens) as i32,
            width: width as i32,
            dtype: pass.dtype.tag(),
            ..rest
        };
        let launch =
            Launch { grid: [pass.tokens, width.div_ceil(threads), 1], block: [threads, 1, 1], shared_bytes: 0 };
        // SAFETY: the caller's promises.
        unsafe { pass.launch([&DECODER_MIX, &DECODER_HOPPER_MIX], launch, &params) }
    }
}
