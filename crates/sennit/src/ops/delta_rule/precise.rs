//! Launches the precise kernels, to which both GPU routes' chunked passes leave the heads that have a b above 1.
//!
//! Only the device knows which those are. So each pass of a call that may have some takes one more launch, which ends
//! at once if the chunked forward has marked none.

use super::call::{BackwardCall, Call, ForwardCall, Shape};
use super::portable::chunked::{
    GradientScratch, forward_scan, gradient_params, reverse_scan, scan_blocks, take_d_states,
};
use crate::device::Launch;
use crate::kernels::delta_rule::precise::{
    PRECISE_SHARED_BYTES, PRECISE_THREADS, PreciseBackwardParams, PreciseForwardParams, PreciseTape,
};
use crate::kernels::delta_rule::recurrence::{Marks, Progress};
use crate::kernels::{GDN_PRECISE_BACKWARD, KDA_PRECISE_BACKWARD};
use crate::tensor::Arena;
use crate::{DeviceProperties, DevicePtr, Result, Stream};

/// A window of the backward has so many chunks of value heads for each SM. With fewer, SMs wait at its end.
fn window_depth(shape: &Shape) -> usize {
    if shape.scalar_gate { 2 } else { 4 }
}

pub(super) fn mark_bytes(shape: &Shape) -> usize {
    if shape.large_beta { (1 + shape.sequences * shape.value_heads).next_multiple_of(16) } else { 0 }
}

/// Null if no b can be above 1.
pub(super) fn carve_marks(arena: &mut Arena, shape: &Shape) -> DevicePtr {
    if shape.large_beta { arena.take_bytes(mark_bytes(shape)) } else { DevicePtr::NULL }
}

/// How many blocks the backward has. Each takes one task after another.
pub(super) fn backward_blocks(shape: &Shape, gpu: &DeviceProperties) -> usize {
    (scan_blocks(shape) + shape.chunk_capacity() * shape.key_heads).min(gpu.multiprocessors)
}

/// What the backward needs. All of it is null if no b can be above 1.
#[derive(Default)]
pub(super) struct Scratch {
    pub progress: DevicePtr,
    pub gradients: GradientScratch,
    window: usize,
    carried: DevicePtr,
}

impl Scratch {
    /// With room for two windows of Z, which does not grow with the tokens. It shares its bytes with `earlier`, which
    /// carves what the route has finished with by then.
    pub fn carve<T>(
        arena: &mut Arena,
        shape: &Shape,
        gpu: &DeviceProperties,
        earlier: impl FnOnce(&mut Arena) -> T,
    ) -> (T, Self) {
        if !shape.large_beta {
            return (earlier(arena), Self::default());
        }
        let chunks = shape.chunk_capacity();
        let window = (window_depth(shape) * gpu.multiprocessors / shape.value_heads).max(1);
        let states = if window < chunks { 2 * shape.value_heads } else { 0 };
        let progress = arena.take::<Progress>(1);
        arena.overlay(earlier, |arena| {
            let d_states = take_d_states(arena, shape, chunks.min(2 * window));
            let gradients = GradientScratch::carve(arena, shape, d_states, backward_blocks(shape, gpu));
            Self { progress, gradients, window, carried: arena.take::<f32>(states * shape.key_size * shape.value_size) }
        })
    }

    /// For a route that has room for Z of all chunks anyway, which makes them one window.
    pub fn sharing(arena: &mut Arena, shape: &Shape, gradients: GradientScratch) -> Self {
        let progress = if shape.large_beta { arena.take::<Progress>(1) } else { DevicePtr::NULL };
        Self { progress, gradients, window: shape.chunk_capacity(), carried: DevicePtr::NULL }
    }
}

/// What a route's forward leaves for the precise kernels.
#[derive(Clone, Copy)]
pub(super) struct Handover {
    /// From [`carve_marks`].
    pub marks: DevicePtr,
    /// Where the sequences of a packed batch start, or null for a dense one.
    pub table: DevicePtr,
    pub tape: PreciseTape,
}

impl Handover {
    /// `progress` is null in a forward.
    pub fn marks(&self, progress: DevicePtr) -> Marks {
        Marks { heads: self.marks, progress }
    }

    /// What the route launches after its own forward, unless no b can be above 1.
    pub fn forward(
        &self,
        gpu: &DeviceProperties,
        call: &Call,
        out: &ForwardCall,
    ) -> Option<(Launch, PreciseForwardParams)> {
        call.shape.large_beta.then(|| {
            let scan = forward_scan(call, out, self.table, self.marks(DevicePtr::NULL));
            (grid(scan_blocks(&call.shape).min(gpu.multiprocessors)), PreciseForwardParams { scan, tape: self.tape })
        })
    }

    /// Leaves the marked heads' shares of dA_log and ddt_bias in the scratch.
    ///
    /// # Safety
    /// As for the route's backward, whose forward ended with the precise one. The scratch was carved for this shape, and the route's own
    /// backward scan has run with its progress.
    pub unsafe fn backward(
        &self,
        stream: &Stream,
        gpu: &DeviceProperties,
        call: &Call,
        out: &BackwardCall,
        scratch: &Scratch,
    ) -> Result<()> {
        let shape = &call.shape;
        if !shape.large_beta {
            return Ok(());
        }
        let scan = reverse_scan(call, out, self.table, self.marks(scratch.progress));
        let params = PreciseBackwardParams {
            scan,
            gradients: gradient_params(&scan, out, &scratch.gradients),
            tape: self.tape,
            carried: scratch.carried,
            window: scratch.window as i32,
        };
        let kernel = if shape.scalar_gate { &GDN_PRECISE_BACKWARD } else { &KDA_PRECISE_BACKWARD };
        // SAFETY: the caller's promises.
        unsafe { stream.launch(kernel, grid(backward_blocks(shape, gpu)), &params) }
    }
}

fn grid(blocks: usize) -> Launch {
    Launch::linear(blocks, PRECISE_THREADS as usize, PRECISE_SHARED_BYTES as usize)
}
