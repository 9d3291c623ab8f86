//! The hopper route.

use super::call::{BackwardCall, Call, ForwardCall, Shape};
use crate::{DeviceProperties, Error, Result, Stream};

/// Why these kernels cannot serve a call on a GPU of compute capability 9.0.
pub(super) fn why_untuned(_shape: &Shape) -> Option<&'static str> {
    Some("there are no tuned kernels yet")
}

pub(super) fn forward_workspace_bytes(_shape: &Shape, _gpu: &DeviceProperties) -> usize {
    0
}

pub(super) fn backward_workspace_bytes(_shape: &Shape, _gpu: &DeviceProperties, _deterministic: bool) -> usize {
    0
}

/// # Safety
/// The call keeps the promises of [`super::call`].
pub(super) unsafe fn forward(_: &Stream, _: &DeviceProperties, _: &Call, _: &ForwardCall) -> Result<()> {
    Err(Error::NotImplemented("attention has no hopper forward yet".into()))
}

/// # Safety
/// The call keeps the promises of [`super::call`].
pub(super) unsafe fn backward(_: &Stream, _: &DeviceProperties, _: &Call, _: &BackwardCall) -> Result<()> {
    Err(Error::NotImplemented("attention has no hopper backward yet".into()))
}
