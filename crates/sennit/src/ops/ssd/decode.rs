//! Launches the state update, which serves every GPU.

use super::call::UpdateCall;
use crate::{Error, Result, Stream};

/// # Safety
/// The arguments keep the promises of [`super::call`], and their memory is alive on the stream's device.
pub(super) unsafe fn update(_stream: &Stream, _call: &UpdateCall) -> Result<()> {
    Err(Error::NotImplemented("the GPU state update is not built yet".into()))
}
