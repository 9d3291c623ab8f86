//! Launches the kernels tuned for H100 on a call with a scalar gate.

use super::call::{BackwardCall, Call, ForwardCall, Shape};
use crate::{DeviceProperties, Error, Result, Stream};

pub(super) fn tape_bytes(_shape: &Shape, _gpu: &DeviceProperties) -> usize {
    0
}

pub(super) fn forward_workspace_bytes(_shape: &Shape, _gpu: &DeviceProperties, _taped: bool) -> usize {
    0
}

pub(super) fn backward_workspace_bytes(_shape: &Shape, _gpu: &DeviceProperties) -> usize {
    0
}

/// # Safety
/// The arguments keep the promises of [`super::call`], and their memory is alive on the stream's device.
pub(super) unsafe fn forward(_: &Stream, _: &DeviceProperties, _: &Call, _: &ForwardCall) -> Result<()> {
    Err(Error::NotImplemented("the hopper route has no forward for a scalar gate yet".into()))
}

/// # Safety
/// As for [`forward`], which wrote the tape for the same shape.
pub(super) unsafe fn backward(_: &Stream, _: &DeviceProperties, _: &Call, _: &BackwardCall) -> Result<()> {
    Err(Error::NotImplemented("the hopper route has no backward for a scalar gate yet".into()))
}
