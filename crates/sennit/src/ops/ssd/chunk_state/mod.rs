//! Launches the three chunk functions, which serve every GPU.

use super::call::{ChunkStateCall, CumsumCall, VarlenStateCall};
use crate::{Error, Result, Stream};

/// # Safety
/// The arguments keep the promises of [`super::call`], and their memory is alive on the stream's device.
pub(super) unsafe fn cumsum(_stream: &Stream, _call: &CumsumCall) -> Result<()> {
    Err(Error::NotImplemented("the GPU cumsum is not built yet".into()))
}

/// # Safety
/// The arguments keep the promises of [`super::call`], and their memory is alive on the stream's device.
pub(super) unsafe fn chunk_state(_stream: &Stream, _call: &ChunkStateCall) -> Result<()> {
    Err(Error::NotImplemented("the GPU chunk state is not built yet".into()))
}

/// # Safety
/// The arguments keep the promises of [`super::call`], and their memory is alive on the stream's device.
pub(super) unsafe fn varlen_state(_stream: &Stream, _call: &VarlenStateCall) -> Result<()> {
    Err(Error::NotImplemented("the GPU varlen state is not built yet".into()))
}
