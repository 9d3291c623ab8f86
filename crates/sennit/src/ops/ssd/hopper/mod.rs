//! Launches the hopper scan.

use super::call::{BackwardCall, Call, ForwardCall, Shape};
use crate::{DType, DeviceProperties, Error, Result, Stream};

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
    Err(Error::NotImplemented("the hopper forward is not built yet".into()))
}

/// # Safety
/// The arguments keep the promises of [`super::call`], and their memory is alive on the stream's device.
pub(super) unsafe fn backward(
    _stream: &Stream,
    _gpu: &DeviceProperties,
    _call: &Call,
    _out: &BackwardCall,
) -> Result<()> {
    Err(Error::NotImplemented("the hopper backward is not built yet".into()))
}

/// Why these kernels cannot serve a shape on a GPU of compute capability 9.0.
pub(super) fn why_untuned(shape: &Shape) -> Option<&'static str> {
    if shape.dtype != DType::BF16 {
        Some("the tuned kernels need x, B, C and z in bfloat16")
    } else if !shape.head_size.is_multiple_of(8) || shape.head_size > 128 {
        Some("the tuned kernels need a head size that is a multiple of 8 up to 128")
    } else if !matches!(shape.state_size, 64 | 128 | 256) {
        Some("the tuned kernels need a state size of 64, 128 or 256")
    } else {
        None
    }
}
