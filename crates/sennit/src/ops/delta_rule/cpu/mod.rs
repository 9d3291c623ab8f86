//! The delta rule on the host.

use super::call::{BackwardCall, Call, ForwardCall, RecurrentCall, Shape};
use crate::{Error, Result};

pub(super) fn tape_bytes(_shape: &Shape) -> usize {
    0
}

pub(super) fn forward_workspace_bytes(_shape: &Shape, _taped: bool) -> usize {
    0
}

pub(super) fn backward_workspace_bytes(_shape: &Shape) -> usize {
    0
}

/// # Safety
/// The arguments keep the promises of [`super::call`], and their memory is alive on the host.
pub(super) unsafe fn forward(_call: &Call, _out: &ForwardCall) -> Result<()> {
    Err(Error::NotImplemented("the cpu forward".into()))
}

/// # Safety
/// As for [`forward`], which wrote the tape for the same shape.
pub(super) unsafe fn backward(_call: &Call, _out: &BackwardCall) -> Result<()> {
    Err(Error::NotImplemented("the cpu backward".into()))
}

/// # Safety
/// As for [`forward`].
pub(super) unsafe fn recurrent(_call: &Call, _out: &RecurrentCall) -> Result<()> {
    Err(Error::NotImplemented("the cpu recurrence".into()))
}
