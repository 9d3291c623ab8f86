//! The experts of a few tokens on a GPU, and the sum that ends a block of experts.
//!
//! The unsafe functions ask for the promises of [`crate::decoder::pass`].

use super::Experts;
use crate::decoder::Pass;
use crate::device::Launch;
use crate::kernels::decoder::experts::*;
use crate::kernels::{
    DECODER_CHOSEN, DECODER_HOPPER_CHOSEN, DECODER_HOPPER_MIX, DECODER_HOPPER_SCORE, DECODER_MIX, DECODER_SCORE,
};
use crate::ops::cpu::math::sigmoid;
use crate::ops::layer::Activation;
use crate::ops::params::dense_array;
use crate::tensor::{HostView, RawView};
use crate::{DType, DevicePtr, Result, Route, TensorSpec, View};

/// A slab is at most this large unless its rows are very long, so that several blocks fit side by side.
const SLAB_BYTES: usize = 40 << 10;
const BLOCK: [usize; 3] = [CHOSEN_THREADS as usize, 1, 1];
const WARPS: usize = BLOCK[0] / 32;

/// Whether these kernels serve rows of this width. With more tokens, sorting them by expert is faster.
pub(super) fn takes(pass: &Pass<'_>, width: usize) -> bool {
    pass.route != Route::Cpu
        && !pass.is_invariant()
        && pass.dtype != DType::F32
        && pass.tokens <= CHOSEN_TOKENS as usize
        && width.is_multiple_of(8)
}

/// The warps that share 8 rows of this width, and a block's shared memory.
fn slab(pass: &Pass<'_>, width: usize) -> (usize, usize) {
    let pitch = (2 * width).next_multiple_of(128) + ROW_GAP as usize;
    let splits = (8 * WARPS * pitch).div_ceil(SLAB_BYTES).next_power_of_two().min(WARPS);
    (splits, BLOCK[0] * 2 * size_of::<f32>() + (8 * WARPS / splits + pass.tokens) * pitch)
}

pub(super) fn fits(pass: &Pass<'_>, experts: &Experts<'_>) -> bool {
    let room = pass.stream.properties().map_or(0, |gpu| gpu.shared_memory_per_block);
    experts.down.shape()[1..].iter().all(|&width| takes(pass, width) && slab(pass, width).1 <= room)
}

/// x times a router's weight, in `dtype`, and times a gate's row. [`takes`] holds for x.
pub(super) unsafe fn score(
    pass: &mut Pass<'_>,
    x: RawView,
    (router, dtype): (View<'_>, DType),
    gate: Option<View<'_>>,
) -> Result<(RawView, Option<RawView>)> {
    let [experts, columns] = [0, 1].map(|axis| router.shape()[axis]);
    let (logits, gated) = (pass.take(TensorSpec::of(dtype, &[pass.tokens, experts])), gate.map(|_| pass.rows(1)));
    let params = ScoreParams {
        x: x.ptr,
        weights: [Some(router.raw), gate.map(|gate| gate.raw)].map(|view| dense_array(&view)),
        outs: [Some(logits), gated].map(|view| dense_array(&view)),
        experts: experts as i32,
        columns: columns as i32,
        dtype: pass.dtype.tag(),
    };
    let grid = [experts + usize::from(gate.is_some()), pass.tokens, 1];
    let launch = Launch { grid, block: BLOCK, shared_bytes: WARPS * size_of::<f32>() };
    // SAFETY: the caller's promises.
    unsafe { pass.launch([&DECODER_SCORE, &DECODER_HOPPER_SCORE], launch, &params) }.map(|()| (logits, gated))
}

/// Each chosen expert's result, `[T top_k, L]`. The indices are those of routing.
pub(super) unsafe fn multiply(
    pass: &mut Pass<'_>,
    experts: &Experts<'_>,
    x: RawView,
    index: RawView,
) -> Result<RawView> {
    let first = if experts.is_gated() { SWIGLU } else { SQUARED_RELU };
    [(experts.up, first), (experts.down, KEEP)].into_iter().try_fold(x, |x, (weight, activation)| {
        let (pairs, [all_rows, columns]) = (index.spec().elements(), [1, 2].map(|axis| weight.shape()[axis]));
        let (rows, (splits, shared_bytes)) = (all_rows >> usize::from(activation == SWIGLU), slab(pass, columns));
        let out = pass.take(TensorSpec::of(pass.dtype, &[pairs, rows]));
        let params = ChosenParams {
            x: x.ptr,
            weight: weight.ptr(),
            chosen: index.ptr,
            out: out.ptr,
            tokens: pass.tokens as i32,
            top_k: experts.router.top_k as i32,
            rows: rows as i32,
            columns: columns as i32,
            splits: splits as i32,
            activation,
            dtype: pass.dtype.tag(),
        };
        let launch = Launch { grid: [all_rows.div_ceil(8 * WARPS / splits), pairs, 1], block: BLOCK, shared_bytes };
        // SAFETY: the caller's promises, and routing chooses distinct experts whatever its logits are.
        unsafe { pass.launch([&DECODER_CHOSEN, &DECODER_HOPPER_CHOSEN], launch, &params) }.map(|()| out)
    })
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
        if pass.is_invariant() {
            // SAFETY: the caller's promises.
            return unsafe { self.add_in_steps(pass, stream, shared, gate) };
        }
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

    /// The same with the roundings of the training forward. The parts are the sum.
    unsafe fn add_in_steps(
        &self,
        pass: &mut Pass<'_>,
        stream: RawView,
        mut shared: Option<RawView>,
        gate: Option<RawView>,
    ) -> Result<()> {
        // SAFETY: the caller's promises.
        unsafe {
            if let Some((own, gate)) = shared.zip(gate) {
                let (gates, out) =
                    (RawView::strided(gate.device, gate.ptr, own.spec(), &[1, 0])?, pass.take(own.spec()));
                pass.glu(Activation::Sigmoid, gates, shared.replace(out), out)?;
            }
            shared.into_iter().try_for_each(|shared| pass.accumulate(shared, self.parts))?;
            pass.accumulate(self.parts, stream)
        }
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
        let launch = Launch {
            grid: [pass.tokens, width.div_ceil(threads * MIX_COLUMNS as usize), 1],
            block: [threads, 1, 1],
            shared_bytes: 0,
        };
        // SAFETY: the caller's promises.
        unsafe { pass.launch([&DECODER_MIX, &DECODER_HOPPER_MIX], launch, &params) }
    }
}
