//! Launches the token-by-token kernel, which serves every GPU.

use super::call::{Call, RecurrentCall};
use crate::{DeviceProperties, Error, Result, Stream};

/// # Safety
/// The arguments keep the promises of [`super::call`], and their memory is alive on the stream's device.
pub(super) unsafe fn recurrent(
    _stream: &Stream,
    _gpu: &DeviceProperties,
    _call: &Call,
    _out: &RecurrentCall,
) -> Result<()> {
    Err(Error::NotImplemented("the GPU recurrence".into()))
}
