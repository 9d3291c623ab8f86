//! Launches the kernels that go token by token: an fp32 scan each way, then the gradients of all chunks at once.

use super::super::call::{BackwardCall, Call, ForwardCall, Shape};
use super::super::recurrence::recurrence;
use super::{GatePartials, carve_table, fill_table, intermediate_count, state_strides, sum_gates};
use crate::device::{Kernel, Launch};
use crate::kernels::delta_rule::portable::{
    PORTABLE_FINISH_THREADS, PORTABLE_GRADIENT_BYTES, PORTABLE_LINES, PORTABLE_SCALAR_THREADS_TO_LINE,
    PORTABLE_SCAN_BYTES, PORTABLE_THREAD_BYTES, PortableGradientParams, PortableScanParams,
};
use crate::kernels::{
    PORTABLE_FINISH_KEYS, PORTABLE_FORWARD_64, PORTABLE_FORWARD_128, PORTABLE_FORWARD_256, PORTABLE_GRADIENTS_64,
    PORTABLE_GRADIENTS_128, PORTABLE_GRADIENTS_256, PORTABLE_REVERSE_64, PORTABLE_REVERSE_128, PORTABLE_REVERSE_256,
    PORTABLE_SCALAR_FORWARD_128, PORTABLE_SCALAR_FORWARD_256, PORTABLE_SCALAR_GRADIENTS_128,
    PORTABLE_SCALAR_GRADIENTS_256, PORTABLE_SCALAR_REVERSE_128, PORTABLE_SCALAR_REVERSE_256,
};
use crate::ops::params::{dense_array, token_rows};
use crate::tensor::{Arena, RawView};
use crate::{DevicePtr, Result, Stream};

/// That one launch of the gradients takes.
const MOST_VALUES: usize = 256;

/// One kernel for lines of up to 64, 128 and 256 numbers, and for a scalar gate one for up to 128 and 256.
struct Widths<P: 'static> {
    channels: [&'static Kernel<P>; 3],
    scalar: [&'static Kernel<P>; 2],
}

static FORWARD: Widths<PortableScanParams> = Widths {
    channels: [&PORTABLE_FORWARD_64, &PORTABLE_FORWARD_128, &PORTABLE_FORWARD_256],
    scalar: [&PORTABLE_SCALAR_FORWARD_128, &PORTABLE_SCALAR_FORWARD_256],
};
static REVERSE: Widths<PortableScanParams> = Widths {
    channels: [&PORTABLE_REVERSE_64, &PORTABLE_REVERSE_128, &PORTABLE_REVERSE_256],
    scalar: [&PORTABLE_SCALAR_REVERSE_128, &PORTABLE_SCALAR_REVERSE_256],
};
static GRADIENTS: Widths<PortableGradientParams> = Widths {
    channels: [&PORTABLE_GRADIENTS_64, &PORTABLE_GRADIENTS_128, &PORTABLE_GRADIENTS_256],
    scalar: [&PORTABLE_SCALAR_GRADIENTS_128, &PORTABLE_SCALAR_GRADIENTS_256],
};

/// What a scan leaves for the gradients.
#[derive(Default)]
struct Trail {
    errors: DevicePtr,
    checkpoints: DevicePtr,
}

impl Trail {
    fn carve(arena: &mut Arena, shape: &Shape) -> Self {
        let values = shape.value_heads * shape.value_size;
        Self {
            errors: arena.take::<f32>(shape.rows() * values),
            checkpoints: arena.take::<f32>(shape.chunk_capacity() * values * shape.key_size),
        }
    }
}

struct Tape {
    table: DevicePtr,
    trail: Trail,
}

impl Tape {
    fn carve(arena: &mut Arena, shape: &Shape) -> Self {
        Self { table: carve_table(arena, shape), trail: Trail::carve(arena, shape) }
    }
}

struct BackwardScratch {
    trail: Trail,
    norms: DevicePtr,
    head_dq: DevicePtr,
    head_dk: DevicePtr,
    gate_partials: DevicePtr,
    gate_shares: DevicePtr,
}

impl BackwardScratch {
    fn carve(arena: &mut Arena, shape: &Shape) -> Self {
        let keys = shape.value_heads * shape.key_size;
        let shares = shape.rows() * shape.value_heads * Slabs::of_gradients(shape).per_state;
        Self {
            trail: Trail::carve(arena, shape),
            norms: arena.take::<f32>(shape.rows() * shape.key_heads * 2),
            head_dq: arena.take::<f32>(shape.rows() * keys),
            head_dk: arena.take::<f32>(shape.rows() * keys),
            gate_partials: arena.take::<f32>(shape.chunk_capacity() * keys * 2),
            gate_shares: if shape.scalar_gate { arena.take::<f32>(shares) } else { DevicePtr::NULL },
        }
    }
}

pub(super) fn tape_bytes(shape: &Shape) -> usize {
    Arena::measure(|arena| Tape::carve(arena, shape))
}

pub(super) fn backward_workspace_bytes(shape: &Shape) -> usize {
    Arena::measure(|arena| BackwardScratch::carve(arena, shape))
}

/// A kernel's work: for each head, `states` states of `per_state` slabs each.
struct Slabs {
    scalar_gate: bool,
    heads: usize,
    states: usize,
    per_state: usize,
    threads: usize,
    fixed_shared_bytes: i32,
}

impl Slabs {
    fn of_scan(shape: &Shape) -> Self {
        let threads = Self::threads(shape, shape.key_size);
        let lines = if shape.scalar_gate {
            threads / PORTABLE_SCALAR_THREADS_TO_LINE as usize
        } else {
            PORTABLE_LINES as usize
        };
        Self {
            scalar_gate: shape.scalar_gate,
            heads: shape.value_heads,
            states: shape.sequences,
            per_state: shape.value_size.div_ceil(lines),
            threads,
            fixed_shared_bytes: PORTABLE_SCAN_BYTES,
        }
    }

    fn of_gradients(shape: &Shape) -> Self {
        Self {
            scalar_gate: shape.scalar_gate,
            heads: shape.value_heads,
            states: shape.chunk_capacity(),
            per_state: shape.key_size.div_ceil(PORTABLE_LINES as usize),
            threads: Self::threads(shape, shape.value_size.min(MOST_VALUES)),
            fixed_shared_bytes: PORTABLE_GRADIENT_BYTES,
        }
    }

    /// Of the narrowest kernel that takes lines of `length` numbers.
    fn threads(shape: &Shape, length: usize) -> usize {
        length.next_power_of_two().max(if shape.scalar_gate { 128 } else { 64 })
    }

    /// # Safety
    /// As for [`Stream::launch`].
    unsafe fn launch<P>(&self, stream: &Stream, kernels: &Widths<P>, params: &P) -> Result<()> {
        let threads = self.threads;
        let kernel = if self.scalar_gate { kernels.scalar[threads / 256] } else { kernels.channels[threads / 128] };
        let launch = Launch {
            grid: [self.states * self.per_state, self.heads, 1],
            block: [threads, 1, 1],
            shared_bytes: threads * PORTABLE_THREAD_BYTES as usize + self.fixed_shared_bytes as usize,
        };
        // SAFETY: the caller's promise, and the geometry is the one that this kernel was built for.
        unsafe { stream.launch(kernel, launch, params) }
    }
}

/// # Safety
/// The arguments keep the promises of [`super::super::call`], and their memory is alive on the stream's device.
pub(super) unsafe fn forward(stream: &Stream, call: &Call, out: &ForwardCall) -> Result<()> {
    let shape = &call.shape;
    let Tape { table, trail } = match out.tape {
        Some(tape) => Tape::carve(&mut Arena::new(tape), shape),
        None => Tape { table: carve_table(&mut Arena::new(out.workspace), shape), trail: Trail::default() },
    };
    // SAFETY: the tape and the table were carved for this shape. Beside this scan, zeroing the tape costs little.
    unsafe {
        out.tape.map_or(Ok(()), |tape| stream.zero(tape, tape_bytes(shape)))?;
        fill_table(stream, call, table)?;
    }

    let (state_key_stride, state_value_stride) =
        state_strides(shape, &[call.initial_state, out.final_state, out.intermediate_states]);
    let params = PortableScanParams {
        inputs: recurrence(call),
        table,
        source: token_rows(&call.v),
        first_state: RawView::ptr_or_null(&call.initial_state),
        last_state: RawView::ptr_or_null(&out.final_state),
        result: out.o.ptr,
        errors: trail.errors,
        checkpoints: trail.checkpoints,
        norms: DevicePtr::NULL,
        beta_active: RawView::ptr_or_null(&out.beta_active),
        intermediate_states: RawView::ptr_or_null(&out.intermediate_states),
        intermediate_count: intermediate_count(shape, out),
        state_value_stride,
        state_key_stride,
    };
    // SAFETY: the caller's promises, and the table keeps every sequence within the tokens and the tape's chunks.
    unsafe { Slabs::of_scan(shape).launch(stream, &FORWARD, &params) }
}

/// # Safety
/// As for [`forward`], which wrote the tape for the same shape.
pub(super) unsafe fn backward(stream: &Stream, call: &Call, out: &BackwardCall) -> Result<()> {
    let shape = &call.shape;
    let tape = Tape::carve(&mut Arena::new(out.tape), shape);
    let scratch = BackwardScratch::carve(&mut Arena::new(out.workspace), shape);

    let (state_key_stride, state_value_stride) = state_strides(shape, &[out.d_final_state, out.d_initial_state]);
    let scan = PortableScanParams {
        inputs: recurrence(call),
        table: tape.table,
        source: token_rows(&out.d_o),
        first_state: RawView::ptr_or_null(&out.d_final_state),
        last_state: RawView::ptr_or_null(&out.d_initial_state),
        result: out.dv.ptr,
        errors: scratch.trail.errors,
        checkpoints: scratch.trail.checkpoints,
        norms: scratch.norms,
        state_value_stride,
        state_key_stride,
        ..Default::default()
    };
    let gradients = PortableGradientParams {
        inputs: scan.inputs,
        table: tape.table,
        d_o: scan.source,
        errors: tape.trail.errors,
        d_errors: scratch.trail.errors,
        checkpoints: tape.trail.checkpoints,
        d_checkpoints: scratch.trail.checkpoints,
        norms: scratch.norms,
        head_dq: scratch.head_dq,
        head_dk: scratch.head_dk,
        gate_partials: scratch.gate_partials,
        gate_shares: scratch.gate_shares,
        dq: out.dq.ptr,
        dk: out.dk.ptr,
        dg: out.dg.ptr,
        d_beta: dense_array(&Some(out.d_beta)),
        rows: shape.rows() as i32,
        first_value: 0,
    };

    let threads = PORTABLE_FINISH_THREADS as usize;
    let warps = threads / 32;
    let keys = Launch::linear((shape.rows() * shape.key_heads).div_ceil(warps), threads, 0);
    // SAFETY: the caller's promises. Each kernel reads only what the forward or an earlier one of these wrote.
    unsafe {
        Slabs::of_scan(shape).launch(stream, &REVERSE, &scan)?;
        for first in (0..shape.value_size).step_by(MOST_VALUES) {
            let part = PortableGradientParams { first_value: first as i32, ..gradients };
            Slabs::of_gradients(shape).launch(stream, &GRADIENTS, &part)?;
        }
        stream.launch(&PORTABLE_FINISH_KEYS, keys, &gradients)?;
        sum_gates(
            stream,
            call,
            out,
            tape.table,
            GatePartials { data: scratch.gate_partials, width: shape.key_size, extra_rows: 0 },
        )
    }
}
