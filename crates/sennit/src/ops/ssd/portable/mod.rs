//! Launches the portable scan.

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
pub(super) unsafe fn forward(
    _stream: &Stream,
    _gpu: &DeviceProperties,
    _call: &Call,
    _out: &ForwardCall,
) -> Result<()> {
    Err(Error::NotImplemented("the portable forward is not built yet".into()))
}

/// # Safety
/// The arguments keep the promises of [`super::call`], and their memory is alive on the stream's device.
pub(super) unsafe fn backward(
    _stream: &Stream,
    _gpu: &DeviceProperties,
    _call: &Call,
    _out: &BackwardCall,
) -> Result<()> {
    Err(Error::NotImplemented("the portable backward is not built yet".into()))
}
