//! The delta rule on the host: a scan over chunks of 16 tokens in fp32, with one task for each head of each sequence.
//!
//! [`chunk`] and [`chunk_gradients`] hold the mathematics. The tape is the state that enters each span of 64 tokens.
//! A scalar gate is copied to every channel as it is loaded, and its gradients are summed as they are stored.
//! Each pass is generic over the vector instructions, and is run with the best that the processor has.

mod activation;
mod backward;
mod buffers;
mod chunk;
mod chunk_gradients;
mod forward;
mod problem;
mod recurrent;
#[cfg(test)]
mod tests;
mod token_gradients;
mod tokens;

use pulp::Arch;

use self::{backward::Backward, buffers::Shares, forward::Forward, recurrent::Recurrent};
use super::call::{BackwardCall, Call, DraftCall, ForwardCall, RecurrentCall, Shape};
use crate::Result;
use crate::tensor::Arena;

pub(super) fn tape_bytes(shape: &Shape) -> usize {
    buffers::checkpoints(shape).bytes()
}

pub(super) fn forward_workspace_bytes(_shape: &Shape, _taped: bool) -> usize {
    0
}

pub(super) fn backward_workspace_bytes(shape: &Shape) -> usize {
    Arena::measure(|arena| Shares::carve(arena, shape))
}

/// # Safety
/// The arguments keep the promises of [`super::call`], and their memory is alive on the host.
pub(super) unsafe fn forward(call: &Call, out: &ForwardCall) -> Result<()> {
    // SAFETY: the caller promises it.
    Arch::new().dispatch(unsafe { Forward::new(call, out) })
}

/// # Safety
/// As for [`forward`], which wrote the tape for the same shape.
pub(super) unsafe fn backward(call: &Call, out: &BackwardCall) -> Result<()> {
    // SAFETY: the caller promises it.
    Arch::new().dispatch(unsafe { Backward::new(call, out) })
}

/// # Safety
/// As for [`forward`]. Slots are distinct, and a timetable is filled.
pub(super) unsafe fn recurrent(call: &Call, out: &RecurrentCall, drafts: Option<&DraftCall>) -> Result<()> {
    // SAFETY: the caller promises it.
    Arch::new().dispatch(unsafe { Recurrent::new(call, out, drafts) })
}
