//! Mamba-2 on the host, in fp32.
//!
//! The scan walks chunks of 64 tokens, each cut into pieces wherever the state restarts; [`piece`] holds the forward's
//! mathematics. The tape is the state that enters each chunk. Each pass is generic over the vector instructions, and
//! is run with the best that the processor has. Tasks write disjoint elements, and each sum is taken in a fixed order
//! by one thread, so results do not depend on the number of threads.

mod backward;
mod chunk_state;
mod forward;
mod gradients;
mod piece;
mod problem;
mod spans;
mod steps;
mod update;

use pulp::Arch;

pub(super) use self::chunk_state::{chunk_state, cumsum, varlen_state};
use self::{backward::Backward, backward::Workspace, forward::Forward, update::Update};
use super::call::{BackwardCall, Call, ForwardCall, Shape, SpanRequest, UpdateCall};
use crate::Result;
use crate::tensor::Arena;

pub(super) fn tape_bytes(shape: &Shape) -> usize {
    problem::checkpoints(shape).bytes()
}

pub(super) fn backward_workspace_bytes(shape: &Shape) -> usize {
    Arena::measure(|arena| Workspace::carve(arena, shape))
}

/// It takes its spans straight from the `request`, and leaves their tables alone.
///
/// # Safety
/// The arguments keep the promises of [`super::call`], and their memory is alive on the host.
pub(super) unsafe fn forward(call: &Call, out: &ForwardCall, request: Option<&SpanRequest>) -> Result<()> {
    // SAFETY: the caller promises it.
    Arch::new().dispatch(unsafe { Forward::new(call, out, request) })
}

/// # Safety
/// As for [`forward`], which wrote the tape for the same shape.
pub(super) unsafe fn backward(call: &Call, out: &BackwardCall) -> Result<()> {
    // SAFETY: the caller promises it.
    Arch::new().dispatch(unsafe { Backward::new(call, out) })
}

/// # Safety
/// As for [`forward`]. Slots are distinct.
pub(super) unsafe fn update(call: &UpdateCall) -> Result<()> {
    // SAFETY: the caller promises it.
    Arch::new().dispatch(unsafe { Update::new(call) })
}
