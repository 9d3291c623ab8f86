//! Launches the chunked kernels for any GPU. The forward prepares all chunks at once and then scans them. The backward
//! scans them and then finds all gradients at once.

use super::super::call::{BackwardCall, CHUNK, Call, ForwardCall, Shape};
use super::super::invariant;
use super::super::precise::{self, Handover};
use super::super::recurrence::recurrence;
use super::super::spare;
use super::{
    GatePartials, Scans, carve_table, fill_table, intermediate_count, slabs, state_strides, sum_gates, wants_gate_sums,
};
use crate::device::{Kernel, Launch};
use crate::kernels::delta_rule::portable::chunked::relay::{Relay, RelayedGradientParams};
use crate::kernels::delta_rule::portable::chunked::{
    BLOCK_BYTES, CHANNEL_THREADS, ChunkedGradientParams, ChunkedPrepareParams, ChunkedScanParams, ERROR_BLOCKS,
    GDN_OPERAND_BYTES, GDN_PREPARE_BYTES, GDN_PREPARE_HEADS, GDN_PREPARE_THREADS, GDN_SCAN_BYTES, GRADIENT_BYTES,
    GRADIENT_BYTES64, GRADIENT_BYTES96, KDA_OPERAND_BYTES, KDA_PREPARE_BYTES, KDA_SCAN_BYTES, LEAST_HEAD_SIZE,
    MOST_KEYS, SCAN_WARPS,
};
use crate::kernels::delta_rule::precise::{PreciseForwardParams, PreciseTape, Records};
use crate::kernels::delta_rule::recurrence::Marks;
use crate::kernels::{
    GDN_PORTABLE_FORWARD, GDN_PORTABLE_FORWARD_256, GDN_PORTABLE_GRADIENTS, GDN_PORTABLE_GRADIENTS_64,
    GDN_PORTABLE_GRADIENTS_96, GDN_PORTABLE_PREPARE, GDN_PORTABLE_REVERSE, GDN_PORTABLE_REVERSE_256,
    GDN_PRECISE_FORWARD, KDA_PORTABLE_FORWARD, KDA_PORTABLE_GRADIENTS, KDA_PORTABLE_PREPARE, KDA_PORTABLE_REVERSE,
    KDA_PRECISE_FORWARD,
};
use crate::ops::params::{dense_array, token_rows};
use crate::tensor::{Arena, RawView};
use crate::{DType, DeviceProperties, DevicePtr, Result, Stream};

pub fn serves(shape: &Shape) -> bool {
    let least = LEAST_HEAD_SIZE as usize;
    let most = if shape.scalar_gate { 2 * MOST_KEYS } else { MOST_KEYS };
    let sized = (least..=most as usize).contains(&shape.key_size) && shape.value_size >= least;
    shape.dtype == DType::BF16 && sized && scan_blocks(shape) <= i32::MAX as usize
}

/// What differs between the two rules, and with the size of the keys.
#[derive(Clone, Copy)]
struct Kernels {
    prepare: &'static Kernel<ChunkedPrepareParams>,
    forward: &'static Kernel<ChunkedScanParams>,
    precise_forward: &'static Kernel<PreciseForwardParams>,
    reverse: &'static Kernel<ChunkedScanParams>,
    gradients: &'static Kernel<RelayedGradientParams>,
    operand_bytes: i32,
    scan_shared_bytes: i32,
    gradient_threads: i32,
    gradient_shared_bytes: i32,
}

static GDN: Kernels = Kernels {
    prepare: &GDN_PORTABLE_PREPARE,
    forward: &GDN_PORTABLE_FORWARD,
    precise_forward: &GDN_PRECISE_FORWARD,
    reverse: &GDN_PORTABLE_REVERSE,
    gradients: &GDN_PORTABLE_GRADIENTS,
    operand_bytes: GDN_OPERAND_BYTES,
    scan_shared_bytes: GDN_SCAN_BYTES,
    gradient_threads: CHANNEL_THREADS,
    gradient_shared_bytes: GRADIENT_BYTES,
};
static GDN_64: Kernels = Kernels {
    gradients: &GDN_PORTABLE_GRADIENTS_64,
    gradient_threads: 128,
    gradient_shared_bytes: GRADIENT_BYTES64,
    ..GDN
};
static GDN_96: Kernels = Kernels {
    gradients: &GDN_PORTABLE_GRADIENTS_96,
    gradient_threads: 192,
    gradient_shared_bytes: GRADIENT_BYTES96,
    ..GDN
};
static GDN_256: Kernels = Kernels { forward: &GDN_PORTABLE_FORWARD_256, reverse: &GDN_PORTABLE_REVERSE_256, ..GDN };
static KDA: Kernels = Kernels {
    prepare: &KDA_PORTABLE_PREPARE,
    forward: &KDA_PORTABLE_FORWARD,
    precise_forward: &KDA_PRECISE_FORWARD,
    reverse: &KDA_PORTABLE_REVERSE,
    gradients: &KDA_PORTABLE_GRADIENTS,
    operand_bytes: KDA_OPERAND_BYTES,
    scan_shared_bytes: KDA_SCAN_BYTES,
    gradient_threads: CHANNEL_THREADS,
    gradient_shared_bytes: GRADIENT_BYTES,
};

fn kernels(shape: &Shape) -> &'static Kernels {
    match shape.key_size {
        _ if !shape.scalar_gate => &KDA,
        ..=64 => &GDN_64,
        65..=96 => &GDN_96,
        97..=128 => &GDN,
        _ => &GDN_256,
    }
}

/// Of 16 values, which one warp scans.
fn strips(shape: &Shape) -> usize {
    shape.value_size.div_ceil(16)
}

/// One for each chunk and value head.
fn records(shape: &Shape) -> usize {
    shape.chunk_capacity() * shape.value_heads
}

#[derive(Clone, Copy)]
struct Tape {
    table: DevicePtr,
    marks: DevicePtr,
    operands: DevicePtr,
    /// Null if no backward will follow. The rest then lies in the workspace.
    history: DevicePtr,
}

impl Tape {
    fn carve(arena: &mut Arena, shape: &Shape, taped: bool) -> Self {
        Self {
            table: carve_table(arena, shape),
            operands: arena.take_bytes(records(shape) * kernels(shape).operand_bytes as usize),
            marks: precise::carve_marks(arena, shape),
            history: if taped { arena.take_bytes(records(shape) * history_bytes(shape)) } else { DevicePtr::NULL },
        }
    }

    /// A marked head has no use for its operands, so its factors take their place.
    fn handover(&self, shape: &Shape) -> Handover {
        let history = Records { data: self.history, stride: history_bytes(shape) as i32 };
        let factors = Records { data: self.operands, stride: kernels(shape).operand_bytes };
        let tape =
            if self.history == DevicePtr::NULL { PreciseTape::default() } else { PreciseTape { history, factors } };
        Handover { marks: self.marks, table: self.table, tape }
    }
}

fn state_bytes(shape: &Shape) -> usize {
    strips(shape) * shape.key_size.div_ceil(16) * BLOCK_BYTES as usize
}

/// Of one record.
fn history_bytes(shape: &Shape) -> usize {
    state_bytes(shape) + strips(shape) * (ERROR_BLOCKS * BLOCK_BYTES) as usize
}

/// Room for Z of so many chunks.
pub fn take_d_states(arena: &mut Arena, shape: &Shape, chunks: usize) -> DevicePtr {
    arena.take_bytes(chunks * shape.value_heads * state_bytes(shape))
}

#[derive(Default, Clone, Copy)]
pub struct GradientScratch {
    d_states: DevicePtr,
    pub gate_partials: DevicePtr,
    group_sums: DevicePtr,
}

impl GradientScratch {
    /// For a kernel of so many blocks.
    pub fn carve(arena: &mut Arena, shape: &Shape, d_states: DevicePtr, blocks: usize) -> Self {
        let sums = blocks * 2 * CHUNK * MOST_KEYS as usize;
        Self {
            d_states,
            gate_partials: arena.take::<f32>(records(shape) * 2 * shape.gate_size()),
            group_sums: if shape.scalar_gate || shape.group() == 1 { DevicePtr::NULL } else { arena.take::<f32>(sums) },
        }
    }
}

fn relay_bytes(shape: &Shape) -> usize {
    (1 + gradient_blocks(shape)) * size_of::<i32>()
}

/// The chunked kernels and the precise ones use the first in turn. The second is for a [`Relay`].
fn carve_backward(arena: &mut Arena, shape: &Shape, gpu: &DeviceProperties) -> (precise::Scratch, DevicePtr) {
    let d_states = take_d_states(arena, shape, shape.chunk_capacity());
    let precise_blocks = if shape.large_beta { precise::backward_blocks(shape, gpu) } else { 0 };
    let gradients = GradientScratch::carve(arena, shape, d_states, gradient_blocks(shape).max(precise_blocks));
    (precise::Scratch::sharing(arena, shape, gradients), arena.take_bytes(relay_bytes(shape)))
}

pub(super) fn tape_bytes(shape: &Shape) -> usize {
    Arena::measure(|arena| Tape::carve(arena, shape, true))
}

pub(super) fn untaped_workspace_bytes(shape: &Shape) -> usize {
    Arena::measure(|arena| Tape::carve(arena, shape, false))
}

pub(super) fn backward_workspace_bytes(shape: &Shape, gpu: &DeviceProperties) -> usize {
    Arena::measure(|arena| carve_backward(arena, shape, gpu))
}

fn prepare_grid(shape: &Shape) -> Launch {
    if !shape.scalar_gate {
        return Launch::linear(records(shape), CHANNEL_THREADS as usize, KDA_PREPARE_BYTES as usize);
    }
    Launch {
        grid: [shape.chunk_capacity() * shape.key_heads, shape.group().div_ceil(GDN_PREPARE_HEADS as usize), 1],
        block: [GDN_PREPARE_THREADS as usize, 1, 1],
        shared_bytes: GDN_PREPARE_BYTES as usize,
    }
}

/// One for each sequence, value head and slab of its values.
pub fn scan_blocks(shape: &Shape) -> usize {
    shape.sequences * shape.value_heads * strips(shape).div_ceil(SCAN_WARPS as usize)
}

fn scan_grid(shape: &Shape) -> Launch {
    Launch::linear(scan_blocks(shape), 32 * SCAN_WARPS as usize, kernels(shape).scan_shared_bytes as usize)
}

fn gradient_blocks(shape: &Shape) -> usize {
    shape.chunk_capacity() * shape.key_heads
}

/// This and the next two leave out what lies on the tape.
pub fn forward_scan(call: &Call, out: &ForwardCall, table: DevicePtr, marks: Marks) -> ChunkedScanParams {
    let inputs = recurrence(call);
    let (state_key_stride, state_value_stride) =
        state_strides(&call.shape, &[call.initial_state, out.final_state, out.intermediate_states]);
    ChunkedScanParams {
        inputs,
        table,
        source: inputs.v,
        first_state: RawView::ptr_or_null(&call.initial_state),
        last_state: RawView::ptr_or_null(&out.final_state),
        result: out.o.ptr,
        intermediate_states: RawView::ptr_or_null(&out.intermediate_states),
        intermediate_count: intermediate_count(&call.shape, out),
        state_value_stride,
        state_key_stride,
        marks,
        ..Default::default()
    }
}

pub fn reverse_scan(call: &Call, out: &BackwardCall, table: DevicePtr, marks: Marks) -> ChunkedScanParams {
    let (state_key_stride, state_value_stride) = state_strides(&call.shape, &[out.d_final_state, out.d_initial_state]);
    ChunkedScanParams {
        inputs: recurrence(call),
        table,
        source: token_rows(&out.d_o),
        first_state: RawView::ptr_or_null(&out.d_final_state),
        last_state: RawView::ptr_or_null(&out.d_initial_state),
        result: out.dv.ptr,
        state_value_stride,
        state_key_stride,
        marks,
        ..Default::default()
    }
}

pub fn gradient_params(
    scan: &ChunkedScanParams,
    out: &BackwardCall,
    scratch: &GradientScratch,
) -> ChunkedGradientParams {
    ChunkedGradientParams {
        inputs: scan.inputs,
        table: scan.table,
        d_states: scratch.d_states,
        d_o: scan.source,
        dv: token_rows(&out.dv),
        dq: out.dq.ptr,
        dk: out.dk.ptr,
        dg: dense_array(&Some(out.dg)),
        d_beta: dense_array(&Some(out.d_beta)),
        gate_partials: if wants_gate_sums(out) { scratch.gate_partials } else { DevicePtr::NULL },
        group_sums: scratch.group_sums,
        marks: scan.marks,
        ..Default::default()
    }
}

/// # Safety
/// As for [`super::forward`], on a shape that this module [`serves`].
pub(super) unsafe fn forward(
    stream: &Stream,
    gpu: &DeviceProperties,
    scans: Scans,
    call: &Call,
    out: &ForwardCall,
) -> Result<()> {
    let (shape, kernels) = (&call.shape, kernels(&call.shape));
    let tape = Tape::carve(&mut Arena::new(out.tape.unwrap_or(out.workspace)), shape, out.tape.is_some());
    let (Tape { table, operands, history, .. }, handover) = (tape, tape.handover(shape));
    let marks = handover.marks(DevicePtr::NULL);
    let scan = ChunkedScanParams { operands, saved: history, ..forward_scan(call, out, table, marks) };
    let beta_active = RawView::ptr_or_null(&out.beta_active);
    let operand_bytes = kernels.operand_bytes as usize;
    let used = records(shape) * operand_bytes;
    let padding = used.next_multiple_of(Arena::ALIGNMENT) - used;
    let (inputs, always_steep) = (scan.inputs, call.always_steep().into());
    let prepare = ChunkedPrepareParams { inputs, table, operands, beta_active, marks, always_steep };
    // SAFETY: the caller's promises, and the table keeps every sequence within the tokens and the tape's chunks.
    unsafe {
        // The marks follow the operands' padding.
        stream
            .zero(operands.add_bytes(used), padding + precise::mark_bytes(shape).next_multiple_of(Arena::ALIGNMENT))?;
        fill_table(stream, call, table)?;
        if out.tape.is_some() {
            spare::clear(stream, gpu, shape, table, &[(operands, operand_bytes), (history, history_bytes(shape))])?;
        }
        stream.launch(kernels.prepare, prepare_grid(shape), &prepare)?;
        match scans {
            Scans::Hopper => slabs::scan(stream, gpu, call, &call.v, scan, None),
            Scans::Portable => stream.launch(kernels.forward, scan_grid(shape), &scan),
        }?;
        invariant::mark_all(stream, call, handover.marks)?;
        let precise = handover.forward(gpu, call, out);
        precise.map_or(Ok(()), |(launch, params)| stream.launch(kernels.precise_forward, launch, &params))
    }
}

/// # Safety
/// As for [`forward`], which wrote the tape for the same shape.
pub(super) unsafe fn backward(
    stream: &Stream,
    gpu: &DeviceProperties,
    scans: Scans,
    call: &Call,
    out: &BackwardCall,
) -> Result<()> {
    let (shape, kernels) = (&call.shape, kernels(&call.shape));
    let tape = Tape::carve(&mut Arena::new(out.tape), shape, true);
    let (Tape { table, operands, history, .. }, handover) = (tape, tape.handover(shape));
    let (scratch, ended) = carve_backward(&mut Arena::new(out.workspace), shape, gpu);
    let relays = matches!(scans, Scans::Hopper) && scan_blocks(shape) < gpu.multiprocessors;
    let relay = if relays { Relay { ended, finished: ended.add_bytes(size_of::<i32>()) } } else { Relay::default() };
    let GradientScratch { d_states, gate_partials, .. } = scratch.gradients;
    let marks = handover.marks(scratch.progress);
    let scan = ChunkedScanParams { operands, saved: d_states, ..reverse_scan(call, out, table, marks) };
    let gradients = ChunkedGradientParams { operands, history, ..gradient_params(&scan, out, &scratch.gradients) };
    let gradient_grid = Launch::linear(
        gradient_blocks(shape),
        kernels.gradient_threads as usize,
        kernels.gradient_shared_bytes as usize,
    );
    // SAFETY: the caller's promises. Each kernel reads only what the forward or an earlier one of these wrote. With a
    // relay the gradients wait for its flags, and start only when all of the scan has.
    unsafe {
        stream.zero(ended, if relays { relay_bytes(shape) } else { 0 })?;
        match scans {
            Scans::Hopper => slabs::scan(stream, gpu, call, &out.d_o, scan, Some(relay)),
            Scans::Portable => stream.launch(kernels.reverse, scan_grid(shape), &scan),
        }?;
        stream.launch_with(kernels.gradients, gradient_grid, &RelayedGradientParams { gradients, relay }, relays)?;
        handover.backward(stream, gpu, call, out, &scratch)?;
        sum_gates(
            stream,
            call,
            out,
            table,
            GatePartials { data: gate_partials, width: shape.gate_size(), extra_rows: 0 },
        )
    }
}
