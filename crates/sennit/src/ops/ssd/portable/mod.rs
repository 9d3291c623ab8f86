//! Launches the scan for any GPU: a walk that leaves checkpoints, and then the work of all windows at once.

mod plan;

use self::plan::{BackwardScratch, HeadSets, Tape, has_narrow_operands, squares, windows};
use super::call::{BackwardCall, Call, ForwardCall, Shape};
use crate::device::{Kernel, Launch};
use crate::kernels::ssd::portable::{
    CUT_THREADS, FINISH_THREADS, NARROW_WALK_STAGES, Retreat, SCAN_VECTOR_BYTES, ScanGradientParams, ScanInputs,
    ScanOutputParams, SpanStateParams, WALK_THREADS, WIDE_WALK_STAGES, WalkParams,
};
use crate::kernels::ssd::squares::{NARROW_SQUARE_BYTES, SQUARE_THREADS, STAGING_BYTES, WIDE_SQUARE_BYTES};
use crate::kernels::tiles::TokenRows;
use crate::kernels::{
    SSD_PORTABLE_CUTS, SSD_PORTABLE_FINISH, SSD_PORTABLE_GROUPS_BF16, SSD_PORTABLE_GROUPS_FP32,
    SSD_PORTABLE_HEADS_BF16, SSD_PORTABLE_HEADS_FP32, SSD_PORTABLE_OUTPUTS_BF16, SSD_PORTABLE_OUTPUTS_FP32,
    SSD_PORTABLE_SPANS_BF16, SSD_PORTABLE_SPANS_FP32, SSD_PORTABLE_WALK_BF16, SSD_PORTABLE_WALK_FP32,
};
use crate::ops::params::{dense_array, token_rows};
use crate::tensor::{Arena, RawView};
use crate::{DeviceProperties, DevicePtr, Result, Stream};

/// A kernel for bf16 and for fp32 operands, and what one of its blocks takes.
struct Pass<P: 'static> {
    kernels: [&'static Kernel<P>; 2],
    threads: i32,
    squares: [i32; 2],
    staging_bytes: i32,
}

static WALK: Pass<WalkParams> = Pass {
    kernels: [&SSD_PORTABLE_WALK_BF16, &SSD_PORTABLE_WALK_FP32],
    threads: WALK_THREADS,
    squares: [2 * NARROW_WALK_STAGES, 2 * WIDE_WALK_STAGES],
    staging_bytes: STAGING_BYTES,
};
static SPANS: Pass<SpanStateParams> = Pass::new([&SSD_PORTABLE_SPANS_BF16, &SSD_PORTABLE_SPANS_FP32], 2);
static OUTPUTS: Pass<ScanOutputParams> = Pass::new([&SSD_PORTABLE_OUTPUTS_BF16, &SSD_PORTABLE_OUTPUTS_FP32], 3);
static HEADS: Pass<ScanGradientParams> = Pass::new([&SSD_PORTABLE_HEADS_BF16, &SSD_PORTABLE_HEADS_FP32], 4);
/// Its staging takes the squares' place.
static GROUPS: Pass<ScanGradientParams> = Pass {
    threads: 2 * SQUARE_THREADS,
    staging_bytes: 0,
    ..Pass::new([&SSD_PORTABLE_GROUPS_BF16, &SSD_PORTABLE_GROUPS_FP32], 4)
};

impl<P> Pass<P> {
    const fn new(kernels: [&'static Kernel<P>; 2], squares: i32) -> Self {
        Self { kernels, threads: SQUARE_THREADS, squares: [squares; 2], staging_bytes: STAGING_BYTES }
    }

    /// # Safety
    /// As for [`Stream::launch`].
    unsafe fn launch(&self, stream: &Stream, shape: &Shape, grid: [usize; 3], params: &P) -> Result<()> {
        let width = usize::from(!has_narrow_operands(shape));
        let (kernel, square_bytes) = (self.kernels[width], [NARROW_SQUARE_BYTES, WIDE_SQUARE_BYTES][width]);
        let shared_bytes = (self.squares[width] * square_bytes + self.staging_bytes + SCAN_VECTOR_BYTES) as usize;
        // SAFETY: the caller's promise, and the block is the one that this kernel was built for.
        unsafe { stream.launch(kernel, Launch { grid, block: [self.threads as usize, 1, 1], shared_bytes }, params) }
    }
}

pub(super) fn tape_bytes(shape: &Shape, _gpu: &DeviceProperties) -> usize {
    Arena::measure(|arena| Tape::carve(arena, shape))
}

pub(super) fn forward_workspace_bytes(shape: &Shape, gpu: &DeviceProperties, taped: bool) -> usize {
    if taped { 0 } else { tape_bytes(shape, gpu) }
}

pub(super) fn backward_workspace_bytes(shape: &Shape, gpu: &DeviceProperties) -> usize {
    Arena::measure(|arena| BackwardScratch::carve(arena, shape, gpu))
}

/// They have no spans yet.
fn scan_inputs(call: &Call, gpu: &DeviceProperties, tape: &Tape) -> ScanInputs {
    let shape = &call.shape;
    let sets = HeadSets::new(shape, gpu);
    ScanInputs {
        x: token_rows(&call.x),
        dt: token_rows(&call.dt),
        b: token_rows(&call.b),
        c: token_rows(&call.c),
        a: dense_array(&Some(call.a)),
        dt_bias: dense_array(&call.dt_bias),
        d: dense_array(&call.d),
        seq_idx: dense_array(&call.seq_idx),
        initial_states: RawView::ptr_or_null(&call.initial_states),
        cuts: if shape.has_seq_idx { tape.cuts } else { DevicePtr::NULL },
        checkpoints: tape.checkpoints,
        unrounded: tape.unrounded,
        rule: call.rule.into(),
        initial_count: call.initial_states.map_or(0, |states| states.shape()[0].try_into().unwrap_or(i32::MAX)),
        batch: shape.batch as i32,
        tokens: shape.tokens as i32,
        windows: squares(shape.tokens) as i32,
        heads: shape.heads as i32,
        groups: shape.groups as i32,
        group: shape.group() as i32,
        head_size: shape.head_size as i32,
        state_size: shape.state_size as i32,
        d_per_channel: shape.d_per_channel.into(),
        block_heads: sets.heads as i32,
        head_sets: sets.count as i32,
        ..Default::default()
    }
}

/// A block for each square of each head of `states` states.
fn state_grid(shape: &Shape, states: usize) -> [usize; 3] {
    [states * squares(shape.head_size) * squares(shape.state_size), shape.heads, 1]
}

/// A block for each window and set of heads.
fn slab_grid(shape: &Shape, inputs: &ScanInputs) -> [usize; 3] {
    [windows(shape), shape.groups * inputs.head_sets as usize, 1]
}

fn gate(call: &Call) -> TokenRows {
    call.z.as_ref().map(token_rows).unwrap_or_default()
}

/// # Safety
/// The arguments keep the promises of [`super::call`], and their memory is alive on the stream's device.
pub(super) unsafe fn forward(stream: &Stream, gpu: &DeviceProperties, call: &Call, out: &ForwardCall) -> Result<()> {
    let shape = &call.shape;
    let tape = Tape::carve(&mut Arena::new(out.tape.unwrap_or(out.workspace)), shape);
    let mut inputs = scan_inputs(call, gpu, &tape);
    inputs.aligned = out.is_aligned(shape).into();
    if let Some(spans) = out.spans {
        inputs.span_ids = dense_array(&spans.ids);
        inputs.span_offsets = spans.offsets;
        inputs.spans = spans.count as i32;
        if spans.ids.is_some() {
            inputs.cuts = tape.cuts;
        }
    }
    let threads = CUT_THREADS as usize;
    let cuts = Launch::linear(windows(shape).div_ceil(threads / 32), threads, 0);
    let walk = WalkParams { inputs, last_states: RawView::ptr_or_null(&out.final_states), ..Default::default() };
    let outputs = ScanOutputParams { inputs, z: gate(call), out: token_rows(&out.out), ..Default::default() };
    // SAFETY: the caller's promises. Ids only cut windows into pieces, or pick an initial state once they are checked,
    // and each kernel reads only what an earlier one wrote.
    unsafe {
        if inputs.cuts != DevicePtr::NULL {
            stream.launch(&SSD_PORTABLE_CUTS, cuts, &inputs)?;
        }
        WALK.launch(stream, shape, state_grid(shape, shape.batch), &walk)?;
        if let Some(spans) = out.spans {
            let params = SpanStateParams { inputs, destinations: spans.destinations, dtype: spans.state_dtype.tag() };
            SPANS.launch(stream, shape, state_grid(shape, spans.count), &params)?;
        }
        OUTPUTS.launch(stream, shape, slab_grid(shape, &inputs), &outputs)
    }
}

/// # Safety
/// As for [`forward`], which wrote the tape for the same call.
pub(super) unsafe fn backward(stream: &Stream, gpu: &DeviceProperties, call: &Call, out: &BackwardCall) -> Result<()> {
    let shape = &call.shape;
    let inputs = scan_inputs(call, gpu, &Tape::carve(&mut Arena::new(out.tape), shape));
    let scratch = BackwardScratch::carve(&mut Arena::new(out.workspace), shape, gpu);
    let (d_out, dx) = (token_rows(&out.d_out), token_rows(&out.dx));
    let dy = if shape.has_z { TokenRows { data: scratch.dy, ..dx } } else { d_out };
    let d_final_states = RawView::ptr_or_null(&out.d_final_states);
    let retreat = Retreat { dy, d_final_states, checkpoints: scratch.checkpoints };
    let walk = WalkParams { inputs, retreat, last_states: RawView::ptr_or_null(&out.d_initial_states), backward: 1 };
    let gradients = ScanGradientParams {
        inputs,
        retreat,
        dx,
        db: token_rows(&out.db),
        dc: token_rows(&out.dc),
        d_scores: scratch.d_scores,
        direct: scratch.direct,
        crossing: scratch.crossing,
        d_skips: if out.dd.is_some() { scratch.d_skips } else { DevicePtr::NULL },
        d_dt: out.d_dt.ptr,
        da: dense_array(&out.da),
        dd: dense_array(&out.dd),
        d_dt_bias: dense_array(&out.d_dt_bias),
    };
    let threads = FINISH_THREADS as usize;
    let finish = Launch {
        grid: [shape.heads, 1 + usize::from(out.dd.is_some()), 1],
        block: [threads, 1, 1],
        shared_bytes: threads / 32 * size_of::<f32>(),
    };
    // SAFETY: the caller's promises. Each kernel reads only what the forward or an earlier one of these wrote.
    unsafe {
        if let Some(dz) = &out.dz {
            let ungate = ScanOutputParams { inputs, z: gate(call), d_out, out: token_rows(dz), dy };
            OUTPUTS.launch(stream, shape, slab_grid(shape, &inputs), &ungate)?;
        }
        WALK.launch(stream, shape, state_grid(shape, shape.batch), &walk)?;
        HEADS.launch(stream, shape, slab_grid(shape, &inputs), &gradients)?;
        GROUPS.launch(stream, shape, [windows(shape), shape.groups, squares(shape.state_size)], &gradients)?;
        stream.launch(&SSD_PORTABLE_FINISH, finish, &gradients)
    }
}
