//! Attention on the host: tiles of scores in fp32, with a running softmax.
//!
//! The query heads of a group are interleaved into the rows of one tile, so that they share each tile of keys. No
//! result depends on which thread takes which task. Each pass is generic over the vector instructions, and is run with
//! the best that the processor has.

mod backward;
mod dropout;
mod forward;
mod problem;
mod turns;

use pulp::{Arch, Simd};

use self::{backward::Backward, forward::Forward};
use super::call::{BackwardCall, Cache, Call, ForwardCall, Shape};
use crate::Result;
use crate::device::pool;
use crate::tensor::Arena;

/// The most rows of queries, and the most keys, in a tile of scores.
const TILE: usize = 128;
/// The most tiles that a task keeps at head size 128: of rows in the forward, and of keys in the backward.
const KEPT_ROW_TILES: usize = 4;
const KEPT_KEY_TILES: usize = 2;

/// How many tiles a task keeps while the other side passes, of `tiles` in all. More load that side less often, but must
/// fit a core's cache and leave each thread several tasks. It changes no result.
fn kept_tiles(most: usize, tiles: usize, shape: &Shape) -> Result<usize> {
    let fitting = most * 256 / (shape.key_size + shape.value_size).max(256);
    Ok(fitting.min(tiles / (4 * pool::threads()?)).max(1))
}

/// Compiles `work` with the vector instructions. Unless a bound makes it `FnOnce`, a closure is called through a shim,
/// which keeps a large body out of line and without them.
#[inline(always)]
fn vectorize<S: Simd, R>(simd: S, work: impl FnOnce() -> R) -> R {
    simd.vectorize(work)
}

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
