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

/// The shape for which the tape is written. Gradients need not be invariant, so where a cut pays, a usual forward
/// writes the tape, and a whole one without a tape follows it for the results.
fn recording(shape: &Shape, gpu: &DeviceProperties) -> Shape {
    let usual = Shape { batch_invariant: false, ..*shape };
    if shape.batch_invariant && !shape.large_beta && Cutting::choose(&usual, gpu).max_cuts > 0 { usual } else { *shape }
}

pub(super) fn tape_bytes(shape: &Shape, gpu: &DeviceProperties) -> usize {
    let shape = &recording(shape, gpu);
    Tape::bytes(shape, &Cutting::choose(shape, gpu))
}

pub(super) fn forward_workspace_bytes(shape: &Shape, gpu: &DeviceProperties, taped: bool) -> usize {
    let bytes =
        |shape, tape| Arena::measure(|arena| ForwardScratch::carve(arena, shape, &Cutting::choose(shape, gpu), tape));
    match &recording(shape, gpu) {
        recording if taped && recording != shape => bytes(recording, Some(DevicePtr::NULL)).max(bytes(shape, None)),
        _ => bytes(shape, taped.then_some(DevicePtr::NULL)),
    }
}

pub(super) fn backward_workspace_bytes(shape: &Shape, gpu: &DeviceProperties) -> usize {
    let shape = &recording(shape, gpu);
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
    let shape = recording(&call.shape, gpu);
    // SAFETY: the caller makes the same promises, and the workspace has room for either pass.
    unsafe {
        if out.tape.is_none() || shape == call.shape {
            return launch(stream, gpu, call, out);
        }
        launch(stream, gpu, &Call { shape, ..*call }, out)?;
        launch(stream, gpu, call, &ForwardCall { tape: None, ..*out })
    }
}

/// # Safety
/// As for [`forward`], which wrote the tape for the same shape.
pub(super) unsafe fn backward(stream: &Stream, gpu: &DeviceProperties, call: &Call, out: &BackwardCall) -> Result<()> {
    let launch = if call.shape.scalar_gate { gdn::backward } else { kda::backward };
    // SAFETY: the caller makes the same promises.
    unsafe { launch(stream, gpu, &Call { shape: recording(&call.shape, gpu), ..*call }, out) }
}
