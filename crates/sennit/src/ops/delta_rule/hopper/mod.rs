//! Launches the kernels tuned for H100: KDA's for a gate with channels, and the gated delta rule's for a scalar one.

mod gdn;
mod kda;
mod maps;
mod pass;
mod plan;

use self::plan::{Cutting, ForwardScratch, GdnScratch, KdaScratch, Tape};
use super::call::{BackwardCall, Call, ForwardCall, Shape};
use crate::tensor::Arena;
use crate::{DeviceProperties, DevicePtr, Result, Stream};

const _: () = assert!(crate::kernels::delta_rule::hopper::CHUNK as usize == super::call::CHUNK);

pub(super) fn tape_bytes(shape: &Shape, gpu: &DeviceProperties) -> usize {
    Arena::measure(|arena| Tape::carve(arena, shape, &Cutting::choose(shape, gpu)))
}

pub(super) fn forward_workspace_bytes(shape: &Shape, gpu: &DeviceProperties, taped: bool) -> usize {
    let tape = taped.then_some(DevicePtr::NULL);
    Arena::measure(|arena| ForwardScratch::carve(arena, shape, &Cutting::choose(shape, gpu), tape))
}

pub(super) fn backward_workspace_bytes(shape: &Shape, gpu: &DeviceProperties) -> usize {
    let cutting = Cutting::choose(shape, gpu);
    if shape.scalar_gate {
        Arena::measure(|arena| GdnScratch::carve(arena, shape, gpu, &cutting))
    } else {
        Arena::measure(|arena| KdaScratch::carve(arena, shape, gpu, &cutting))
    }
}

/// # Safety
/// The arguments keep the promises of [`super::call`], and their memory is alive on the stream's device.
pub(super) unsafe fn forward(stream: &Stream, gpu: &DeviceProperties, call: &Call, out: &ForwardCall) -> Result<()> {
    let launch = if call.shape.scalar_gate { gdn::forward } else { kda::forward };
    // SAFETY: the caller makes the same promises.
    unsafe { launch(stream, gpu, call, out) }
}

/// # Safety
/// As for [`forward`], which wrote the tape for the same shape.
pub(super) unsafe fn backward(stream: &Stream, gpu: &DeviceProperties, call: &Call, out: &BackwardCall) -> Result<()> {
    let launch = if call.shape.scalar_gate { gdn::backward } else { kda::backward };
    // SAFETY: the caller makes the same promises.
    unsafe { launch(stream, gpu, call, out) }
}
