//! Attention on the host: tiles of scores in fp32, with a running softmax.
//!
//! The query heads of a group are interleaved into the rows of one tile, so that they share each tile of keys. No
//! result depends on which thread takes which task. Each pass is generic over the vector instructions, and is run with
//! the best that the processor has.

mod backward;
mod dropout;
mod forward;
mod problem;

use pulp::Arch;

use self::{backward::Backward, forward::Forward};
use super::call::{BackwardCall, Cache, Call, ForwardCall, Shape};
use crate::Result;
use crate::tensor::Arena;

/// The most rows of queries, and the most keys, in a tile of scores.
const TILE: usize = 128;

pub(super) fn backward_workspace_bytes(shape: &Shape) -> usize {
    Arena::measure(|arena| backward::carve(arena, shape))
}

/// # Safety
/// The arguments keep the promises of [`super::call`], and their memory is alive on the host.
pub(super) unsafe fn forward(call: &Call, cache: Option<&Cache>, out: &ForwardCall) -> Result<()> {
    // SAFETY: the caller promises it.
    Arch::new().dispatch(unsafe { Forward::new(call, cache, out) })
}

/// # Safety
/// As for [`forward`].
pub(super) unsafe fn backward(call: &Call, out: &BackwardCall) -> Result<()> {
    // SAFETY: the caller promises it.
    Arch::new().dispatch(unsafe { Backward::new(call, out) })
}
