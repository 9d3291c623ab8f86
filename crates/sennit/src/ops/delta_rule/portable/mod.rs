//! The route for any GPU. bf16 heads of the usual sizes go through the tensor cores in chunks, and the rest token by
//! token in fp32.

pub(super) mod chunked;
mod slabs;
mod tokens;

use super::call::{BackwardCall, CHUNK, Call, ForwardCall, Shape};
use super::recurrence::recurrence;
use crate::device::Launch;
use crate::kernels::delta_rule::portable::{
    PORTABLE_CHUNK, PORTABLE_FINISH_THREADS, PortableGateSumParams, PortableStart, PortableTableParams,
};
use crate::kernels::{PORTABLE_FINISH_GATE, PORTABLE_TABLE};
use crate::ops::params::dense_array;
use crate::tensor::{Arena, RawView};
use crate::{DeviceProperties, DevicePtr, Result, Stream};

const _: () = assert!(PORTABLE_CHUNK as usize == CHUNK, "intermediate states are stored with the checkpoints");

/// Which scans go between the chunked kernels.
#[derive(Clone, Copy)]
pub(super) enum Scans {
    Portable,
    /// Only for the gated delta rule.
    Hopper,
}

pub(super) fn tape_bytes(shape: &Shape, _gpu: &DeviceProperties) -> usize {
    if chunked::serves(shape) { chunked::tape_bytes(shape) } else { tokens::tape_bytes(shape) }
}

pub(super) fn forward_workspace_bytes(shape: &Shape, _gpu: &DeviceProperties, taped: bool) -> usize {
    match taped {
        true => 0,
        false if chunked::serves(shape) => chunked::untaped_workspace_bytes(shape),
        false => Arena::measure(|arena| carve_table(arena, shape)),
    }
}

pub(super) fn backward_workspace_bytes(shape: &Shape, gpu: &DeviceProperties) -> usize {
    if chunked::serves(shape) {
        chunked::backward_workspace_bytes(shape, gpu)
    } else {
        tokens::backward_workspace_bytes(shape)
    }
}

/// # Safety
/// The arguments keep the promises of [`super::call`], and their memory is alive on the stream's device.
pub(super) unsafe fn forward(
    stream: &Stream,
    gpu: &DeviceProperties,
    scans: Scans,
    call: &Call,
    out: &ForwardCall,
) -> Result<()> {
    // SAFETY: the caller's promises, and the same test sized the tape and the workspace.
    unsafe {
        if chunked::serves(&call.shape) {
            chunked::forward(stream, gpu, scans, call, out)
        } else {
            tokens::forward(stream, call, out)
        }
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
    // SAFETY: as in `forward`.
    unsafe {
        if chunked::serves(&call.shape) {
            chunked::backward(stream, gpu, scans, call, out)
        } else {
            tokens::backward(stream, call, out)
        }
    }
}

/// Where the sequences of a packed batch start. It is null for a dense one.
pub(super) fn carve_table(arena: &mut Arena, shape: &Shape) -> DevicePtr {
    if shape.packed { arena.take::<PortableStart>(shape.sequences + 1) } else { DevicePtr::NULL }
}

/// # Safety
/// `table` is from [`carve_table`] for the call's shape.
unsafe fn fill_table(stream: &Stream, call: &Call, table: DevicePtr) -> Result<()> {
    let Shape { packed, sequences, tokens, brief_tokens, .. } = call.shape;
    if !packed {
        return Ok(());
    }
    let offsets = dense_array(&call.cu_seqlens);
    let params = PortableTableParams {
        offsets,
        table,
        sequences: sequences as i32,
        tokens: tokens as i32,
        brief_tokens: brief_tokens as i32,
    };
    // SAFETY: the offsets and the table both have N + 1 entries.
    unsafe { stream.launch(&PORTABLE_TABLE, Launch::linear(1, 32, 0), &params) }
}

/// The strides of K and V, which all of a call's states share.
pub(super) fn state_strides(shape: &Shape, states: &[Option<RawView>]) -> (i32, i32) {
    match states.iter().flatten().next().map(RawView::strides) {
        Some(&[.., key, value]) => (key as i32, value as i32),
        _ => (shape.value_size as i32, 1),
    }
}

/// How many chunks store the state that enters them.
fn intermediate_count(shape: &Shape, out: &ForwardCall) -> i32 {
    out.intermediate_states.map_or(0, |states| states.shape()[0] * states.shape()[1]).min(shape.chunk_capacity()) as i32
}

pub(super) fn wants_gate_sums(out: &BackwardCall) -> bool {
    out.d_a_log.is_some() || out.d_dt_bias.is_some()
}

/// Shares of ddt_bias and of dA_log, as `[rows, HV, 2, width]`.
#[derive(Clone, Copy)]
pub(super) struct GatePartials {
    pub data: DevicePtr,
    pub width: usize,
    /// How many rows are to be added to sums that are already stored. With 0 there is one for each of the table's chunks.
    pub extra_rows: usize,
}

/// Adds up the shares of dA_log and ddt_bias.
///
/// # Safety
/// If they are wanted, an earlier kernel has written the partials.
pub(super) unsafe fn sum_gates(
    stream: &Stream,
    call: &Call,
    out: &BackwardCall,
    table: DevicePtr,
    partials: GatePartials,
) -> Result<()> {
    if !wants_gate_sums(out) {
        return Ok(());
    }
    let params = PortableGateSumParams {
        inputs: recurrence(call),
        table,
        partials: partials.data,
        d_a_log: dense_array(&out.d_a_log),
        d_dt_bias: dense_array(&out.d_dt_bias),
        width: partials.width as i32,
        extra_rows: partials.extra_rows as i32,
        scalar_gate: call.shape.scalar_gate.into(),
    };
    let threads = PORTABLE_FINISH_THREADS as usize;
    let launch = Launch::linear(call.shape.value_heads, threads, threads / 32 * size_of::<[f32; 2]>());
    // SAFETY: the caller's promise.
    unsafe { stream.launch(&PORTABLE_FINISH_GATE, launch, &params) }
}
