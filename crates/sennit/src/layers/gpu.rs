//! Launches the decoder's kernels. The unsafe functions ask for the promises of [`super::pass`].

use super::full::Rotary;
use super::pass::{Combine, Finish, Norm, Pass};
use super::recurrence::Recurrence;
use super::{LinearAttentionConfig, Past};
use crate::device::{Kernel, Launch};
use crate::kernels::decoder::*;
use crate::kernels::tiles::DenseArray;
use crate::kernels::{
    DECODER_COMBINE, DECODER_DELTA, DECODER_EMBED, DECODER_GREEDY, DECODER_HOPPER_COMBINE, DECODER_HOPPER_DELTA,
    DECODER_HOPPER_MATVEC, DECODER_HOPPER_ROTARY, DECODER_MATVEC, DECODER_NORM, DECODER_ROTARY,
};
use crate::tensor::RawView;
use crate::{DevicePtr, Result, Route, Stream};

/// A slab is at most this large unless its rows are very long, so that the blocks of several kernels fit side by side.
const SLAB_BYTES: usize = 40 << 10;
/// Room for a value from each warp of any block.
const SHARES_BYTES: usize = 32 * size_of::<u64>();

/// Launches the portable kernel, or else the tuned one, which overlaps its predecessors.
unsafe fn launch<P>(
    pass: &Pass<'_>,
    [portable, tuned]: [&'static Kernel<P>; 2],
    launch: Launch,
    params: &P,
) -> Result<()> {
    let overlapped = pass.choice.route == Route::Hopper;
    // SAFETY: the caller's promise. The tuned kernels wait before they write, or read anything but weights.
    unsafe { pass.stream.launch_with(if overlapped { tuned } else { portable }, launch, params, overlapped) }
}

fn array(view: RawView) -> DenseArray {
    DenseArray { data: view.ptr, dtype: view.dtype().tag() }
}

fn offset_norm(norm: Norm) -> OffsetNorm {
    OffsetNorm { weight: array(norm.weight), out: norm.out.ptr, eps: norm.eps }
}

/// One token's projections, with the steps before and after them, in one launch.
pub(super) struct Matvec {
    params: MatvecParams,
    shared_bytes: usize,
}

impl Matvec {
    /// `None` unless there is one token on a GPU, in whole runs, and two rows of a weight fit in shared memory.
    pub fn new(
        pass: &Pass<'_>,
        x: RawView,
        norm: Option<Norm>,
        projections: &[super::pass::Projection<'_>],
    ) -> Option<Self> {
        let (gpu, columns) = (pass.stream.properties()?, x.spec().elements());
        if pass.tokens != 1 || !columns.is_multiple_of(RUN as usize) || !x.ptr.is_aligned_to(16) {
            return None;
        }
        let row_bytes = x.spec().bytes();
        let slab_rows = 1 << (SLAB_BYTES / row_bytes).clamp(2, MOST_SLAB_ROWS as usize).ilog2();
        let factors = norm.map_or(0, |_| columns * size_of::<f32>());
        let shared_bytes = MATVEC_HEADER_BYTES as usize + slab_rows * row_bytes + factors;
        let mut params = MatvecParams {
            x: x.ptr,
            norm: norm.map(offset_norm).unwrap_or_default(),
            finish: FINISH_NOTHING,
            columns: columns as i32,
            slab_rows: slab_rows as i32,
            dtype: pass.dtype.tag(),
            ..MatvecParams::default()
        };
        for (place, (weight, out)) in params.projections.iter_mut().zip(projections) {
            *place = Projection { weight: weight.ptr(), out: out.ptr, rows: weight.shape()[0] as i32 };
        }
        (shared_bytes <= gpu.shared_memory_per_block).then_some(Self { params, shared_bytes })
    }

    pub fn finished_by(mut self, finish: Finish) -> Self {
        let params = &mut self.params;
        (params.finish, params.residual, params.result) = match finish {
            Finish::Nothing => (FINISH_NOTHING, DevicePtr::NULL, DevicePtr::NULL),
            Finish::Residual { x, sum } => (FINISH_RESIDUAL, x.ptr, sum.ptr),
            Finish::Gated { product } => (FINISH_GATED, DevicePtr::NULL, product.ptr),
        };
        self
    }

    /// Follows the first projection with the mixer's convolution.
    pub fn convolved(mut self, mixer: &Recurrence<'_>) -> Self {
        let taps = mixer.config.conv_width as i32;
        self.params.convolution = Convolution { filter: array(mixer.filter), history: mixer.history.ptr, taps };
        (self.params.finish, self.params.result) = (FINISH_CONVOLUTION, mixer.c.ptr);
        self
    }

    pub unsafe fn run(&self, pass: &Pass<'_>) -> Result<()> {
        let (rows, slab_rows) =
            (self.params.projections.map(|part| part.rows as usize), self.params.slab_rows as usize);
        let blocks = match self.params.finish {
            FINISH_GATED => rows[0].div_ceil(slab_rows / 2),
            _ => rows.iter().map(|rows| rows.div_ceil(slab_rows)).sum(),
        };
        let geometry = Launch::linear(blocks, MATVEC_THREADS as usize, self.shared_bytes);
        // SAFETY: the caller's promise, and the blocks are exactly the slabs.
        unsafe { launch(pass, [&DECODER_MATVEC, &DECODER_HOPPER_MATVEC], geometry, &self.params) }
    }
}

/// Whether a head's state fits in the registers of one block.
pub(super) fn has_delta_step(config: &LinearAttentionConfig) -> bool {
    config.key_head_dim <= 4 * DELTA_THREADS as usize / config.value_head_dim * DELTA_ROWS as usize
}

/// The delta rule and the gated norm for one token. It needs [`has_delta_step`].
pub(super) unsafe fn delta_step(pass: &Pass<'_>, mixer: &Recurrence<'_>) -> Result<()> {
    let config = mixer.config;
    let params = DeltaStepParams {
        qkv: mixer.c.ptr,
        z: mixer.z.ptr,
        a: mixer.a.ptr,
        b: mixer.b.ptr,
        a_log: array(mixer.a_log),
        dt_bias: array(mixer.dt_bias),
        norm: array(mixer.norm),
        state: mixer.state.ptr,
        y: mixer.y.ptr,
        gated: mixer.gated.ptr,
        key_heads: config.key_heads as i32,
        value_heads: config.value_heads as i32,
        key_size: config.key_head_dim as i32,
        value_size: config.value_head_dim as i32,
        dtype: pass.dtype.tag(),
        eps: config.eps,
    };
    let geometry = Launch::linear(config.value_heads, DELTA_THREADS as usize, DELTA_SHARED_BYTES as usize);
    // SAFETY: the caller's promise.
    unsafe { launch(pass, [&DECODER_DELTA, &DECODER_HOPPER_DELTA], geometry, &params) }
}

pub(super) unsafe fn rotate(pass: &Pass<'_>, rotary: &Rotary<'_>) -> Result<()> {
    let (config, pairs) = (rotary.config, rotary.config.rotary_dim / 2);
    let (past, known_past) = match rotary.past {
        Past::Host(count) => (DevicePtr::NULL, count as i32),
        Past::Device(counter) => (counter.ptr(), 0),
    };
    let mut params = RotaryParams {
        q_full: rotary.q_full.ptr,
        q_split: rotary.q_split.ptr,
        gate_split: rotary.gate_split.ptr,
        k: rotary.k.ptr,
        q_norm: offset_norm(rotary.q_norm),
        k_norm: offset_norm(rotary.k_norm),
        past,
        known_past,
        heads: config.heads as i32,
        key_heads: config.key_value_heads as i32,
        head_size: config.head_dim as i32,
        pairs: pairs as i32,
        dtype: pass.dtype.tag(),
        magnitude: rotary.rope.magnitude(),
        frequencies: Default::default(),
    };
    for (place, frequency) in params.frequencies.iter_mut().flat_map(|bank| &mut bank.at).zip(rotary.rope.frequencies())
    {
        *place = frequency;
    }
    let grid = [pass.tokens, config.heads + config.key_value_heads, 1];
    let geometry = Launch { grid, block: [HEAD_THREADS as usize, 1, 1], shared_bytes: SHARES_BYTES };
    // SAFETY: the caller's promise.
    unsafe { launch(pass, [&DECODER_ROTARY, &DECODER_HOPPER_ROTARY], geometry, &params) }
}

pub(super) unsafe fn combine(pass: &Pass<'_>, operation: Combine, a: RawView, b: RawView, out: RawView) -> Result<()> {
    let (count, threads) = (out.spec().elements(), ROW_THREADS as usize);
    let params = CombineParams {
        a: a.ptr,
        b: b.ptr,
        out: out.ptr,
        count: count as i64,
        operation: operation as i32,
        dtype: pass.dtype.tag(),
        aligned: [a, b, out].iter().all(|view| view.ptr.is_aligned_to(16)),
    };
    let geometry = Launch::linear(count.div_ceil(threads * RUN as usize), threads, 0);
    // SAFETY: the caller's promise.
    unsafe { launch(pass, [&DECODER_COMBINE, &DECODER_HOPPER_COMBINE], geometry, &params) }
}

pub(super) unsafe fn norm(stream: &Stream, x: RawView, norm: Norm) -> Result<()> {
    let params =
        RowNormParams { x: x.ptr, norm: offset_norm(norm), columns: x.shape()[1] as i32, dtype: x.dtype().tag() };
    // SAFETY: the caller's promise.
    unsafe { stream.launch(&DECODER_NORM, Launch::linear(x.shape()[0], ROW_THREADS as usize, SHARES_BYTES), &params) }
}

pub(super) unsafe fn embed(stream: &Stream, table: RawView, ids: RawView, out: RawView) -> Result<()> {
    let (vocabulary, columns) = (table.shape()[0] as i32, table.shape()[1] as i32);
    let params =
        EmbedParams { table: table.ptr, ids: ids.ptr, out: out.ptr, vocabulary, columns, dtype: out.dtype().tag() };
    // SAFETY: the caller's promise, and the kernel follows no id outside the table.
    unsafe { stream.launch(&DECODER_EMBED, Launch::linear(ids.shape()[0], ROW_THREADS as usize, 0), &params) }
}

pub(super) unsafe fn greedy(
    stream: &Stream,
    logits: RawView,
    token: RawView,
    position: Option<RawView>,
    only_finite: bool,
) -> Result<()> {
    let params = GreedyParams {
        logits: logits.ptr,
        token: token.ptr,
        position: RawView::ptr_or_null(&position),
        count: logits.shape()[0] as i32,
        dtype: logits.dtype().tag(),
        aligned: logits.ptr.is_aligned_to(16),
        only_finite,
    };
    // SAFETY: the caller's promise.
    unsafe { stream.launch(&DECODER_GREEDY, Launch::linear(1, GREEDY_THREADS as usize, SHARES_BYTES), &params) }
}
